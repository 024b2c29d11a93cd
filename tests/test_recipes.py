"""The recipes of docs/your-own.md, run as they are printed, but for their length."""

import importlib
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    evaluate,
    import_patched_script,
    insert_code,
    make_agent,
    make_small_args,
    read_json,
    read_scalars,
)

import dqn_lunar
import sac_continuous
from offpolicy_tools.__main__ import main as run_tools


def read_recipe(heading, language="python"):
    section = (ROOT / "docs/your-own.md").read_text().split(f"## {heading}\n")[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_commands(heading, directory=None):
    """Run a recipe's shell commands in this process, with short training, and return their results."""
    results = []
    for line in read_recipe(heading, "sh").replace("runs/RUN", str(directory)).splitlines():
        _, program, *argv = shlex.split(line)
        if program == "-m":
            results.append(run_tools(argv[1:]))
            continue
        script = importlib.import_module(program.removesuffix(".py"))
        if "--evaluate" in argv:
            results.append(script.evaluate_run(script.parse_args(argv)))
        else:
            short = "--total-timesteps 40 --learning-starts 30 --batch-size 8 --no-compile --eval-episodes 1"
            args = script.parse_args([*argv, *short.split()])
            args.env_kwargs |= {"max_episode_steps": 20} if "CarRacing" in args.env_id else {}
            results.append(script.train(args))
    return results


@pytest.fixture
def pendulum_run():
    (directory,) = run_commands("Use a vector environment")
    assert read_json(directory)["args"]["num_envs"] == 4
    return directory


@pytest.mark.parametrize("heading", ["Use your own environment", "Learn from pixels"])
def test_environment_recipe_trains(heading):
    (directory,) = run_commands(heading)
    assert "losses/td_loss" in read_scalars(directory)


def test_fine_tune(pendulum_run):
    (directory,) = run_commands("Fine-tune", pendulum_run)
    assert read_json(directory)["init_from"]["run_id"] == read_json(pendulum_run)["run_id"]


def test_robustness(pendulum_run):
    changed_returns, best_returns = run_commands("Test robustness", pendulum_run)
    assert best_returns == evaluate(sac_continuous, pendulum_run) != changed_returns[:1]
    assert len(list(pendulum_run.glob("videos/*.mp4"))) == 1


def test_act_with_a_trained_agent(pendulum_run):
    names = {}
    exec(read_recipe("Act with a trained agent").replace("runs/RUN", str(pendulum_run)), names)
    args = sac_continuous.parse_args(["--evaluate", str(pendulum_run)])
    env, agent = sac_continuous.make_env(args), make_agent(sac_continuous, args)
    agent.actor.load_state_dict(torch.load(pendulum_run / "best_model.pt")["state"]["actor"])
    obs = env.reset(seed=0)[0]
    for _ in range(200):
        obs, _, _, _, info = env.step(agent.select_actions(obs[None])[0])
    assert names["total"] == pytest.approx(info["raw_return"])


def test_export_to_onnx(pendulum_run):
    run_commands("Export to ONNX", pendulum_run)
    names = {}
    exec(read_recipe("Export to ONNX"), names)
    assert names["actions"][0] == pytest.approx(sac_continuous.load_policy(pendulum_run)([1, 0, 0]), abs=1e-5)


def test_optuna_recipe_survives_a_diverged_trial():
    code = read_recipe("Search for hyperparameters").replace("20_000", "1_010, compile=False, eval_episodes=1")
    bad_first = 'study.enqueue_trial({"learning_rate": 1e30})\nstudy.optimize'
    names = {}
    with pytest.warns(UserWarning, match="out of range"):
        exec(code.replace("n_trials=20", "n_trials=2").replace("study.optimize", bad_first), names)
    bad, good = names["study"].trials
    assert (bad.state.name, good.state.name) == ("FAIL", "COMPLETE")
    assert good.value == read_json(next(Path("runs").glob("*/result.json")).parent, "result.json")["final_eval_return"]


def test_wandb_sweep_file_gives_valid_flags():
    sweep = yaml.safe_load(read_recipe("Search for hyperparameters", "yaml"))
    assert sweep["program"] == "dqn_lunar.py" and sweep["metric"]["name"] == "eval/mean_return"
    for pick in 0, -1:
        values = {k: x.get("values", [x.get("value", x.get("min"))])[pick] for k, x in sweep["parameters"].items()}
        assert dqn_lunar.parse_args([f"--{k}={x}" for k, x in values.items()]) == dqn_lunar.Args(**values)


def test_normalize_observations():
    line, last = read_recipe("Normalize observations").splitlines()
    script = import_patched_script("dqn_lunar", insert_code("make_env", line.strip()))
    directory = script.train(make_small_args(script, env_id="CartPole-v1"))
    assert last.strip() == "return env" and "NormalizeObservation 0" in torch.load(directory / "model.pt")["wrappers"]
    assert script.load_policy(directory)(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)
