"""`make demo`: train DQN on LunarLander, and record a video of the best model."""

import statistics

from dqn_lunar import evaluate_run, parse_args, train

FLAGS = "--double-q --dueling --n-step 3 --exp-name demo --eval-frequency 5000"
TOTAL_TIMESTEPS = 100_000
SOLVED_RETURN = 200


def main() -> None:
    run_directory = train(parse_args([*FLAGS.split(), "--total-timesteps", str(TOTAL_TIMESTEPS)]))
    print("\nEvaluating the best model on unseen seeds, and recording a video.")
    returns = evaluate_run(parse_args(["--evaluate", str(run_directory / "best_model.pt"), "--capture-video"]))
    if statistics.mean(returns) < SOLVED_RETURN:
        raise SystemExit(f"The mean return is below {SOLVED_RETURN}. Try dqn_lunar.py with another --seed.")
    print(f"Solved: the mean return is above {SOLVED_RETURN}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
