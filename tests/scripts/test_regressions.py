"""Faults that are known from other RL code."""

import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    get_script_name,
    hook_actions,
    load_saved_state,
    make_agent_and_buffer,
    make_small_args,
    make_toy_args,
    read_json,
    read_scalars,
    read_weights,
    start_process,
    to_argv,
)

import ddpg_continuous
import dqn_atari
import dqn_lunar
import sac_continuous
import td3_continuous
import td7_continuous

CONTINUOUS_SCRIPTS = [ddpg_continuous, td3_continuous, td7_continuous, sac_continuous]
CONTINUOUS = pytest.mark.parametrize("script", CONTINUOUS_SCRIPTS, ids=get_script_name)
VECTOR = pytest.mark.parametrize("script", [dqn_lunar, *CONTINUOUS_SCRIPTS], ids=get_script_name)
DQN = pytest.mark.parametrize("script", [dqn_lunar, dqn_atari], ids=get_script_name)


def sample_stored_transitions(script, args):
    """Return the distinct (obs, reward, discount, next_obs) that a run on a toy environment put in replay."""
    with mock.patch.object(script.ReplayBuffer, "add", autospec=True, side_effect=script.ReplayBuffer.add) as add:
        script.train(args)
    batches = [add.call_args.args[0].sample() for _ in range(100)]
    return {tuple(row) for o, _, r, d, n, *_ in batches for row in torch.cat([o, r, d, n], dim=1).tolist()}


def load_atari_transitions(directory):
    """Return the action, reward, discount and next_obs_offset of each transition in replay."""
    buffer = load_saved_state(directory)["buffer"]
    rows = buffer["transitions"]["rows"]
    is_sampleable = buffer["priorities"]["values"].flatten() > 0
    for slot, value in buffer["pending_priorities"].items():  # Only sample() applies these to the priorities.
        is_sampleable[slot] = value
    return rows[is_sampleable[: len(rows)]]


@VECTOR
@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("ending", "last_discount"), [("truncated", 0.5), ("terminated", 0)])
def test_only_termination_zeroes_the_discount(script, num_envs, ending, last_discount):
    """The environment also reuses its observation array."""
    settings = dict(gamma=0.5, total_timesteps=36, num_envs=num_envs) | ({"n_step": 1} if script is dqn_lunar else {})
    args = make_toy_args(script, options={"ending": ending}, **settings)
    assert sample_stored_transitions(script, args) == {(0, 1, 0.5, 1), (1, 1, 0.5, 2), (2, 1, last_discount, 3)}


def test_n_step_returns_are_per_environment():
    args = make_toy_args(dqn_lunar, "RandomLengthEnv", gamma=0.5, n_step=2, num_envs=4, learning_starts=300)
    transitions = sample_stored_transitions(dqn_lunar, args)
    complete = {(n, 1.5, 0.25, n - 2) for n in range(2, 7)} | {(2, 1.5, 0, 0), (1, 1, 0, 0), (1, 1, 0.5, 0)}
    awaiting_next_step = {(n, 1, 0.5, n - 1) for n in range(2, 7)}
    assert complete <= transitions <= complete | awaiting_next_step


@pytest.mark.parametrize("num_envs", [1, 2])
def test_atari_frame_limit_keeps_the_discount(num_envs):
    settings = dict(learning_starts=300, buffer_size=400, keep_checkpoint=True, num_envs=num_envs)
    directory = dqn_atari.train(make_small_args(dqn_atari, **settings))
    assert len(read_scalars(directory)["charts/episodic_return"]) >= 2
    assert load_atari_transitions(directory)[:, 2].min() > 0.8


@VECTOR
def test_every_episode_of_every_environment_is_logged(script):
    args = make_toy_args(script, options={"ending": "truncated", "reward": 2.0}, total_timesteps=13, num_envs=2)
    directory = script.train(args)
    scalars = read_scalars(directory)
    assert scalars["charts/episodic_return"] == [(6, 6), (6, 6), (12, 6), (12, 6)]
    assert scalars["charts/episodic_length"] == [(6, 3), (6, 3), (12, 3), (12, 3)]
    assert read_json(directory, "result.json")["steps"] == 14
    assert not [tag for tag in scalars if "success" in tag]


@VECTOR
def test_returns_and_success_rate_are_per_environment(script):
    args = make_toy_args(script, "RandomLengthEnv", num_envs=3, learning_starts=300, eval_episodes=20)
    scalars = read_scalars(script.train(args))
    assert scalars["charts/episodic_return"] == scalars["charts/episodic_length"]
    lengths = np.array([length for _, length in scalars["charts/episodic_length"]])
    assert set(lengths) == set(range(1, 7))
    assert scalars["charts/success_rate"][-1][1] == pytest.approx(np.mean(lengths[-100:] % 2))
    assert 0 < scalars["eval/success_rate"][-1][1] < 1


@DQN
def test_double_q_selects_with_the_online_network(script):
    agent, buffer = make_agent_and_buffer(script, make_small_args(script, dueling=False))
    for network, first_two in (agent.q_network, [1.0, 0]), (agent.target_network, [2.0, 5]):
        network.head.weight.data.zero_()
        network.head.bias.data.zero_()[:2] = torch.tensor(first_two)
    obs, action, reward, discount, next_obs, weight = buffer.sample()
    metrics = agent.update(obs, action * 0 + 1, reward * 0, discount * 0 + 1, next_obs, weight)
    assert (metrics["losses/td_error"] == 2).all()


@DQN
def test_epsilon_greedy_is_independent_per_environment(script):
    agent, _ = make_agent_and_buffer(script, make_small_args(script))
    agent.predict_q_values = lambda obs: np.eye(agent.num_actions)[np.ones(len(obs), int)]
    frequencies = np.bincount(agent.select_actions(np.zeros(10_000), epsilon=0.4)) / 10_000
    assert frequencies == pytest.approx(0.4 / agent.num_actions + 0.6 * np.eye(agent.num_actions)[1], abs=0.02)


@CONTINUOUS
def test_action_bounds_may_differ_by_axis(script):
    env = script.make_env(make_toy_args(script, options={"actions": "asymmetric"}))
    env.reset()
    for action in ([-1, -1], [0, 0], [1, 0.5]):
        env.step(np.float32(action))
    assert np.array(env.unwrapped.actions).tolist() == [[0, -10], [0.5, 10], [1, 20]]


@pytest.mark.parametrize("script", [td3_continuous, td7_continuous], ids=get_script_name)
def test_smoothing_noise_differs_by_sample_axis_and_call(script):
    agent, buffer = make_agent_and_buffer(script, make_small_args(script, policy_noise=0.01))
    actions = []
    agent.target_actor = lambda *_: torch.zeros(8, 3)
    agent.target_critics = [lambda _, action, *__: actions.append(action) or action[:, :1]]
    for _ in range(2):
        agent.update_critic(*buffer.sample())
    assert len(torch.cat(actions).unique()) == 2 * 8 * 3


def test_loss_inputs_have_equal_shapes(script):
    name = "huber_loss" if script is td7_continuous else "mse_loss"
    with mock.patch.object(script.F, name, side_effect=lambda q, y, **_: (q - y).square().mean()) as loss:
        script.train(make_small_args(script, total_timesteps=50))
    assert {(q.shape, y.shape) for (q, y), _ in loss.call_args_list} == {((8, 1), (8, 1))}


def test_discrete_actions_may_start_below_zero():
    env = dqn_lunar.make_env(make_toy_args(dqn_lunar, options={"actions": "offset"}))
    env.reset()
    for action in range(3):
        env.step(action)
    assert env.unwrapped.actions == [-1, 0, 1]


@pytest.mark.parametrize(("env_id", "size", "one_count"), [("FrozenLake-v1", 16, 1), ("Blackjack-v1", 45, 3)])
def test_integer_and_tuple_observations_are_one_hot(env_id, size, one_count):
    obs = dqn_lunar.make_env(dqn_lunar.Args(env_id=env_id)).reset(seed=0)[0]
    assert (obs.shape, obs.sum()) == ((size,), one_count)


def test_atari_score_is_the_raw_score_of_a_whole_game():
    settings = dict(total_timesteps=900, learning_starts=900, buffer_size=1000, eval_frequency=0, keep_checkpoint=True)
    args, lives = make_small_args(dqn_atari, env_kwargs={}, n_step=1, end_e=1, reward_shape="clip", **settings), []
    with hook_actions(dqn_atari, lambda _, env: lives.append(env.unwrapped.ale.lives())):
        directory = dqn_atari.train(args)
    (length, score), *_ = read_scalars(directory)["charts/episodic_return"]
    rewards = load_atari_transitions(directory)[:length, 1]
    assert lives[length - 1] == 1 and rewards.max() == 1
    assert score >= 10 * rewards.sum() > 0  # The smallest pellet is worth 10.


@pytest.mark.parametrize("script", [dqn_lunar, td3_continuous], ids=get_script_name)
def test_evaluation_truncates_an_endless_episode(script):
    directory = script.train(make_toy_args(script, options={"ending": "never"}, total_timesteps=1))
    assert read_json(directory, "result.json")["final_eval_return"] == 10_000


def test_evaluation_limit_applies_to_atari_ram():
    args = dqn_lunar.Args(env_id="ale_py:ALE/Breakout-v5", env_kwargs={"obs_type": "ram", "frameskip": 1})
    env = dqn_lunar.make_eval_env(args, {})
    env.reset(seed=0)
    assert next(step for step in range(1, 30_000) if any(env.step(0)[2:4])) == 10_000


def test_evaluation_and_checkpoints_do_not_affect_training(script):
    frequent = make_small_args(script, total_timesteps=120, eval_frequency=50, checkpoint_frequency=33)
    never = make_small_args(script, total_timesteps=120, eval_frequency=0, checkpoint_frequency=0)
    is_equal = read_weights(script.train(frequent)) == read_weights(script.train(never))
    assert is_equal


def test_seed_determines_the_run(script):
    runs = [script.train(make_small_args(script, total_timesteps=80, num_envs=2, seed=seed)) for seed in (1, 1, 2)]
    first, same, other = map(read_weights, runs)
    assert [first == same, first == other] == [True, False]


def test_run_directories_are_flat_and_unique():
    with mock.patch.object(dqn_lunar.time, "time", return_value=1000.0):
        args = make_toy_args(dqn_lunar, total_timesteps=1, exp_name="../a:b")
        names = [dqn_lunar.train(args).as_posix() for _ in range(2)]
    assert names == [f"runs/CounterEnv-v0__..-a-b__1__{timestamp}" for timestamp in (1000, 1001)]


def test_working_directory_supplies_the_environment_and_shadows_no_library():
    Path("wandb.py").write_text("raise SystemExit")  # --track imports it after the environment.
    source = (ROOT / "gridworld.py").read_text() + "# edited\n"
    Path("gridworld.py").write_text(source)
    argv = to_argv({"env_id": "gridworld:GridWorld-v0", "total_timesteps": 1, "track": True, "compile": False})
    process = start_process(dqn_lunar.__file__, *argv, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "Finished in" in process.communicate()[0]
    (stored_path,) = Path("runs").glob("*/environment/*.py")
    assert stored_path.read_text() == source


def test_library_outside_site_packages_is_not_stored_as_user_code(monkeypatch):
    Path("target").mkdir()
    Path("target/grid_library.py").write_text("from gridworld import GridWorld")
    monkeypatch.syspath_prepend(Path("target").resolve())
    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", "grid_library:GridWorld"))
    args = dqn_lunar.Args(env_id="Grid-v0")
    assert "environment/grid_library.py" in dqn_lunar.collect_source_files(args)
    Path("target/grid_library-1.0.dist-info").mkdir()
    assert list(dqn_lunar.collect_source_files(args)) == ["script.py"]


def test_closed_pipe_saves_a_checkpoint():
    argv = to_argv({"total_timesteps": 20_000, "learning_starts": 20_000, "compile": False, "eval_frequency": 0})
    process = start_process(dqn_lunar.__file__, *argv, stderr=subprocess.PIPE)
    next(line for line in process.stdout if line.startswith("step 1,000"))
    process.stdout.close()
    assert "--resume" in process.stderr.read() and process.wait()
    assert torch.load(next(Path("runs").glob("*/checkpoint.pt")))["step"] >= 2_000


def test_sighup_is_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with hook_actions(dqn_lunar, lambda *_: os.kill(os.getpid(), signal.SIGHUP)):
            directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=10))
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert read_json(directory, "result.json")["steps"] == 10
