"""Train the baseline of time_to_score.py, and log its evaluations to TensorBoard as the training scripts do."""

import argparse
from importlib import import_module
from typing import Any

import numpy as np
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack
from torch.utils.tensorboard import SummaryWriter


def make_env(workload: str, env_id: str, seed: int) -> Any:
    if workload != "atari":
        return make_vec_env(env_id, seed=seed)
    import_module("ale_py")
    return VecFrameStack(make_atari_env(env_id, seed=seed, env_kwargs={"frameskip": 1}), 4)


def build_agent(workload: str, env: Any, seed: int) -> tuple[Any, int]:
    """The agent and its run's length, from the hyperparameters of rl_zoo3 2.9.2."""
    options: dict[str, Any] = {"env": env, "seed": seed, "device": "cpu"}
    if workload == "lunar":
        options.update(
            learning_rate=6.3e-4,
            batch_size=128,
            buffer_size=50_000,
            learning_starts=0,
            target_update_interval=250,
            train_freq=4,
            gradient_steps=-1,
            exploration_final_eps=0.1,
            exploration_fraction=0.012,  # The Zoo stops at 100k steps. This run may continue, with the same 12k.
            policy_kwargs={"net_arch": [256, 256]},
        )
        return DQN("MlpPolicy", **options), 1_000_000
    if workload == "atari":
        options.update(
            learning_rate=1e-4,
            batch_size=32,
            buffer_size=100_000,
            learning_starts=100_000,
            target_update_interval=1000,
            train_freq=4,
            exploration_fraction=0.1,
            exploration_final_eps=0.01,
        )
        return DQN("CnnPolicy", **options), 10_000_000
    options.update(
        learning_rate=1e-3,
        batch_size=256,
        learning_starts=10_000,
        policy_kwargs={"net_arch": [400, 300]},
        action_noise=NormalActionNoise(np.zeros(6), np.full(6, 0.1)),
    )
    return TD3("MlpPolicy", **options), 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, value_type in ("workload", str), ("env_id", str), ("seed", int), ("eval_frequency", int):
        parser.add_argument(name, type=value_type)
    args = parser.parse_args()
    agent, total_steps = build_agent(args.workload, make_env(args.workload, args.env_id, args.seed), args.seed)
    eval_env = make_env(args.workload, args.env_id, args.seed + 1000)
    writer = SummaryWriter(f"runs/sb3__{args.seed}")

    def evaluate_if_due(*_: Any) -> bool:
        if agent.num_timesteps % args.eval_frequency == 0:
            mean_return, _std = evaluate_policy(agent, eval_env, n_eval_episodes=10)
            writer.add_scalar("eval/mean_return", mean_return, agent.num_timesteps)
            writer.flush()
        return True

    agent.learn(total_steps, callback=evaluate_if_due)


if __name__ == "__main__":
    main()
