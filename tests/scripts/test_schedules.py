"""Schedules, for any run length and any number of environments."""

from unittest import mock

import pytest
from helpers import (
    assert_same_run,
    get_script_name,
    load_saved_state,
    make_small_args,
    make_toy_args,
    read_scalars,
    resume,
    train_until_signal,
)

import ddpg_continuous
import dqn_atari
import dqn_lunar
import sac_continuous
import td3_continuous
import td7_continuous

LONGEST_WARM_UP = {ddpg_continuous: 25_000, td3_continuous: 50_000, td7_continuous: 10_000, sac_continuous: 25_000}
CONTINUOUS = pytest.mark.parametrize("script", LONGEST_WARM_UP, ids=get_script_name)


def count_warm_up_steps(script, args):
    with (
        mock.patch.object(script.ReplayBuffer, "sample", autospec=True, side_effect=EOFError) as sample,
        pytest.raises(EOFError),
    ):
        script.train(args)
    return sample.call_args.args[0].insert_count - 1


@CONTINUOUS
@pytest.mark.parametrize(("total", "given", "expected"), [(600, None, 100), (600, 0, 0), (10**6, None, None)])
def test_default_warm_up_is_a_sixth_of_the_run_up_to_a_limit(script, total, given, expected):
    args = make_toy_args(script, learning_starts=given, eval_frequency=0, checkpoint_frequency=0)
    args.total_timesteps = total  # A program may set it late.
    assert count_warm_up_steps(script, args) == (LONGEST_WARM_UP[script] if expected is None else expected)
    assert args.learning_starts == given


@CONTINUOUS
def test_extended_run_keeps_its_warm_up(script):
    args = make_toy_args(script, learning_starts=None, total_timesteps=120)
    assert_same_run(resume(script, train_until_signal(script, args, 10)), script.train(args))
    longer = script.parse_args(["--resume", str(train_until_signal(script, args, 10)), "--total-timesteps", "600"])
    assert count_warm_up_steps(script, longer) == 20


@pytest.mark.parametrize("script", [dqn_lunar, dqn_atari], ids=get_script_name)
def test_exploration_fraction_overrides_exploration_steps(script):
    def find_midpoint(args, length):
        return next(step for step in range(10**6) if script.compute_epsilon(args, step, length) <= 0.5)

    args = script.Args(end_e=0)
    assert find_midpoint(args, 20_000) == find_midpoint(args, 10**6) == args.exploration_steps / 2
    assert find_midpoint(script.Args(end_e=0, exploration_fraction=0.5), 400) == 100


def test_td7_learning_rates_decay_linearly():
    rates = dict(learning_rate=1e-3, actor_learning_rate=2e-3, critic_learning_rate=4e-3, learning_rate_decay=0.5)
    agent = load_saved_state(train_until_signal(td7_continuous, make_toy_args(td7_continuous, **rates), 150))["agent"]
    found = [agent[f"{name}_optimizer"]["lr"].item() for name in ("encoder", "actor", "critic")]
    assert found == pytest.approx([0.75e-3, 1.5e-3, 3e-3])


@pytest.mark.parametrize("script", [dqn_lunar, dqn_atari], ids=get_script_name)
@pytest.mark.parametrize("num_envs", [1, 3, 10])
def test_dqn_update_counts_are_independent_of_num_envs(script, num_envs):
    settings = dict(total_timesteps=90, train_frequency=4, target_network_frequency=7, keep_checkpoint=True)
    with mock.patch.object(script, "soft_update") as soft_update:
        directory = script.train(
            make_toy_args(script, "PixelEnv" if script is dqn_atari else "CounterEnv", num_envs=num_envs, **settings)
        )
    assert soft_update.call_count == 90 // 7
    assert load_saved_state(directory)["agent"]["optimizer"]["step_count"] == 90 // 4 - 40 // 4


@CONTINUOUS
@pytest.mark.parametrize("num_envs", [1, 3, 7])
def test_continuous_update_counts_are_independent_of_num_envs(script, num_envs):
    args = make_toy_args(script, total_timesteps=63, updates_per_step=2, num_envs=num_envs, keep_checkpoint=True)
    agent = load_saved_state(script.train(args))["agent"]
    assert [agent[f"{name}_optimizer"]["step_count"] for name in ("critic", "actor")] == [46, 46 // 3]


def test_events_fire_when_the_step_crosses_a_multiple():
    scalars = read_scalars(dqn_lunar.train(make_small_args(dqn_lunar, num_envs=7, eval_frequency=130)))
    assert [step for step, _ in scalars["eval/mean_return"]] == [133, 266, 301]
    assert [step for step, _ in scalars["losses/td_loss"]] == [105, 203, 301]
