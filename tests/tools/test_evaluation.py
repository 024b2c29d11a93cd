"""--evaluate, and the best model."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    evaluate,
    hash_files,
    make_small_args,
    make_toy_args,
    read_json,
    read_weights,
    resume,
    train_agent,
)

import dqn_lunar
import td3_continuous


def test_evaluate_uses_the_trained_model_and_saves_the_returns(script, capsys):
    directory, agent = train_agent(script, make_small_args(script, total_timesteps=100))
    returns = evaluate(script, directory, "--eval-episodes", 3, "--seed", 7)
    args = make_small_args(script, eval_episodes=3)
    final_infos, _ = script.evaluate(args, agent, script.make_env(args), np.random.default_rng([7, 4]))
    assert returns == [info["raw_return"] for info in final_infos]
    saved = read_json(directory, "evaluation-*.json")
    assert (saved["returns"], saved["model"], saved["is_training_env"]) == (returns, "model.pt", True)
    assert "Return over 3 episodes" in capsys.readouterr().out


def test_evaluate_accepts_its_flags_and_rejects_others():
    directory = dqn_lunar.train(make_small_args(dqn_lunar))
    variants = [[], ["--seed", 2], ["--eval-epsilon", 1]]
    assert len({evaluate(dqn_lunar, directory, *argv)[0] for argv in variants}) == 3
    assert len(list(directory.glob("evaluation-*.json"))) == 3
    with pytest.raises(gym.error.Error, match="--hidden-sizes .* conflicts"):
        evaluate(dqn_lunar, directory, "--hidden-sizes", 4)
    with pytest.raises(gym.error.Error, match="cannot read .*model.pt"):
        evaluate(dqn_lunar, dqn_lunar.train(make_small_args(dqn_lunar, save_model=False)))


def test_another_condition_is_stored_separately():
    directory = dqn_lunar.train(make_toy_args(dqn_lunar, options={"length": 9, "max_episode_steps": 5}))
    assert evaluate(dqn_lunar, directory) == [5]
    hashes = hash_files(directory)
    assert evaluate(dqn_lunar, directory, "--env-kwargs", '{"length": 9, "max_episode_steps": 7}') == [7]
    (new_path,) = hash_files(directory).keys() - hashes.keys()
    assert hashes.items() <= hash_files(directory).items()
    saved = read_json(directory, new_path.name)
    assert (saved["is_training_env"], saved["env_kwargs"]["max_episode_steps"]) == (False, 7)
    assert evaluate(dqn_lunar, directory, "--env-id", "toy_envs:ConstantStateEnv-v0") == [3]


def test_edited_environment_is_another_condition():
    directory = dqn_lunar.train(make_small_args(dqn_lunar, env_id="gridworld:GridWorld-v0", total_timesteps=1))
    (directory / "environment" / "gridworld.py").write_text((ROOT / "gridworld.py").read_text().replace("0.7", "0.8"))
    evaluate(dqn_lunar, directory)
    assert read_json(directory, "evaluation-*.json")["is_training_env"] is False


def test_environment_with_other_spaces_is_rejected():
    directory = td3_continuous.train(make_small_args(td3_continuous, total_timesteps=1))
    with pytest.raises(gym.error.Error, match=r"actor.body.0.weight is of shape \(8, 11\) .* \(8, 3\)"):
        evaluate(td3_continuous, directory, "--env-id", "Pendulum-v1")


def mock_evaluation(returns, stop_after=None):
    """Make evaluations return these values in turn."""
    remaining = list(returns)

    def evaluate_next(*_):
        if remaining[0] == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        return [{"raw_return": remaining.pop(0)}], 0.0

    return mock.patch.object(dqn_lunar, "evaluate", evaluate_next)


def test_best_model_is_kept_across_a_resume(capsys):
    args = make_small_args(dqn_lunar, total_timesteps=400, eval_frequency=100, exploration_fraction=None)
    with mock_evaluation([1.0, 9.0, 3.0], stop_after=3.0), pytest.raises(SystemExit):
        dqn_lunar.train(args)
    (directory,) = Path("runs").iterdir()
    with mock_evaluation([4.0]):
        result = read_json(resume(dqn_lunar, directory), "result.json")
    assert (result["final_eval_return"], result["best_eval_return"], result["best_eval_step"]) == (4, 9, 200)
    last_line, best_line = capsys.readouterr().out.splitlines()[-2:]
    assert "4.00" in last_line and "9.00 at step 200" in best_line

    args.total_timesteps = 200
    shorter_run = dqn_lunar.train(args)
    is_equal = read_weights(directory, "best_model.pt") == read_weights(shorter_run)
    assert is_equal
    assert evaluate(dqn_lunar, directory / "best_model.pt") == evaluate(dqn_lunar, shorter_run)
    saved = read_json(directory, "evaluation-*.json")
    assert (saved["model"], saved["steps"]) == ("best_model.pt", 200)


def test_best_model_newer_than_the_checkpoint_is_not_overwritten():
    args = make_toy_args(dqn_lunar, eval_frequency=100, checkpoint_frequency=150)
    with mock_evaluation([1.0, 9.0, np.nan]), pytest.raises(gym.error.Error, match="nan"):
        dqn_lunar.train(args)
    (directory,) = Path("runs").iterdir()
    with mock_evaluation([2.0, 3.0]):
        resume(dqn_lunar, directory)
    assert torch.load(directory / "best_model.pt")["evaluation"]["best_eval_return"] == 9


def test_copied_model_is_evaluated():
    directory = dqn_lunar.train(make_small_args(dqn_lunar))
    expected = evaluate(dqn_lunar, directory)
    shutil.copy(directory / "model.pt", "my lander.pt")
    shutil.rmtree("runs")
    assert evaluate(dqn_lunar, "my lander.pt") == expected
