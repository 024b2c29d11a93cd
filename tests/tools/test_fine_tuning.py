"""--init-from."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    get_script_name,
    import_patched_script,
    insert_code,
    load_saved_state,
    make_small_args,
    make_toy_args,
    read_json,
    read_scalars,
    resume,
    train_agent,
    train_until_signal,
)
from torch.testing import assert_close

import dqn_atari
import dqn_lunar
import td3_continuous


def test_new_run_starts_from_the_model_and_records_it(script):
    source = script.train(make_small_args(script, total_timesteps=100))
    settings = dict(init_from=source, total_timesteps=20, seed=2, gamma=0.5, num_envs=2, keep_checkpoint=True)
    directory = script.train(make_small_args(script, **settings))
    actual, expected = (load_saved_state(run, "model.pt") for run in (directory, source))
    assert actual.pop("rng") != expected.pop("rng")
    assert_close(actual, expected, rtol=0, atol=0)
    agent = load_saved_state(directory)["agent"]
    assert all(agent[name]["step_count"] == 0 for name in agent if name.endswith("optimizer"))
    assert read_json(directory)["init_from"]["run_id"] == read_json(source)["run_id"]


@pytest.mark.parametrize("script", [dqn_lunar, td3_continuous], ids=get_script_name)
def test_loaded_policy_acts_during_the_warm_up(script):
    source, agent = train_agent(script, make_small_args(script))
    no_noise = {"end_e": 0} if script is dqn_lunar else {"exploration_noise": 0}
    with mock.patch.object(script.ReplayBuffer, "add", autospec=True) as add:
        script.train(make_small_args(script, init_from=source, total_timesteps=40, **no_noise))
    assert add.call_count == 40
    assert all(np.array_equal(call.args[2], agent.select_actions(call.args[1])) for call in add.call_args_list)


def test_atari_mean_frame_is_not_recomputed():
    source = dqn_atari.train(make_small_args(dqn_atari, total_timesteps=50))
    directory = dqn_atari.train(make_small_args(dqn_atari, init_from=source, total_timesteps=50, seed=2))
    assert torch.equal(*(load_saved_state(run, "model.pt")["q_network"]["mean_frame"] for run in (source, directory)))


def test_statistics_are_loaded_but_the_time_limit_is_not():
    script = import_patched_script("dqn_lunar", insert_code("make_env", "env = gym.wrappers.NormalizeObservation(env)"))
    source = script.train(make_toy_args(script, options={"length": 9, "max_episode_steps": 5}))
    options = {"length": 9, "max_episode_steps": 7}
    directory = script.train(make_toy_args(script, options=options, init_from=source, total_timesteps=7))
    assert read_scalars(directory)["charts/episodic_length"] == [(7, 7)]
    wrappers = torch.load(directory / "model.pt")["wrappers"]
    assert wrappers["NormalizeObservation 0"]["obs_rms"]["count"] == pytest.approx(361 + 9, abs=0.01)


def test_fine_tuned_run_resumes_without_its_source():
    source = dqn_lunar.train(make_small_args(dqn_lunar, seed=5))
    args = make_small_args(dqn_lunar, init_from=source / "best_model.pt")
    uninterrupted, directory = dqn_lunar.train(args), train_until_signal(dqn_lunar, args, 20)
    source.rename("moved")
    assert_same_run(resume(dqn_lunar, directory), uninterrupted)


@pytest.mark.parametrize(
    ("script", "changes", "message"),
    [
        (dqn_lunar, {"hidden_sizes": (9,)}, r"q_network.body.0.weight is of shape \(8, 8\) .* of shape \(9, 8\)"),
        (dqn_lunar, {"env_id": "CartPole-v1"}, r"of shape \(8, 8\) .* of shape \(8, 4\)"),
        (dqn_lunar, {"dueling": False}, "q_network.value.weight .* absent"),
        (td3_continuous, {}, "from dqn_lunar.py, has none of"),
    ],
)
def test_mismatch_is_named_before_a_directory_is_created(script, changes, message):
    source = dqn_lunar.train(make_small_args(dqn_lunar, total_timesteps=1))
    with pytest.raises(gym.error.Error, match=message):
        script.train(make_small_args(script, init_from=source, **changes))
    assert list(source.parent.iterdir()) == [source]
