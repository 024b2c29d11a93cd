"""dqn_atari.py: preprocessing, ALE's native vector environment, and other pixel environments."""

import os
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    evaluate,
    import_patched_script,
    load_saved_state,
    make_small_args,
    make_toy_args,
    read_json,
    read_scalars,
    read_weights,
    resume,
    train_until_signal,
)

import dqn_atari


@pytest.mark.parametrize("frame_skip", [4, 12])
@pytest.mark.parametrize(
    ("env_id", "sticky"), [("MsPacman-v0", 0.25), ("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)]
)
def test_make_env_skips_frames_once_and_keeps_sticky_actions(env_id, sticky, frame_skip):
    env = dqn_atari.make_env(dqn_atari.Args(env_id=env_id, frame_skip=frame_skip))
    obs, _ = env.reset(seed=0)
    frames = [env.step(0)[4]["episode_frame_number"] for _ in range(10)]
    assert set(np.diff(frames)) == {frame_skip}
    assert (obs.shape, obs.dtype) == ((4, 56, 56), np.uint8)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@pytest.mark.parametrize("frame_skip", [1, 2, 4, 12])
def test_make_env_presses_fire(frame_skip):
    env = dqn_atari.make_env(dqn_atari.Args(env_id="ALE/Breakout-v5", frame_skip=frame_skip))
    env.reset(seed=0)
    for _ in range(8):
        assert any(env.step(0)[2] for _ in range(2000 // frame_skip))
        env.reset()


EVERY_GAME = [spec.id for spec in gym.registry.values() if spec.namespace == "ALE"]
GAMES = EVERY_GAME if os.environ.get("EVERY_GAME") else ["ALE/Backgammon-v5", "ALE/VideoCheckers-v5", "ALE/Skiing-v5"]


@pytest.mark.parametrize("env_id", GAMES)
def test_game_trains_and_evaluates(env_id):
    logged = read_scalars(dqn_atari.train(make_small_args(dqn_atari, env_id=env_id, total_timesteps=240, num_envs=2)))
    assert np.isfinite([logged[tag][-1][1] for tag in ("losses/td_loss", "eval/mean_return")]).all()


@pytest.mark.parametrize(("shape", "expected"), [("sqrt", [-2, 0, 1, 40]), ("clip", [-1, 0, 1, 1])])
def test_reward_shaping(shape, expected):
    args = dqn_atari.Args(reward_shape=shape, gamma=0.5)
    results = dqn_atari.compute_reward_and_discount(args, np.array([-4, 0, 1, 1600]), np.zeros(4, bool), {})
    assert [x.tolist() for x in results] == [expected, [0.5] * 4]


@pytest.mark.parametrize(("life_loss", "ends"), [(True, 3), (False, 1)])
def test_life_loss_zeroes_the_discount_only(life_loss, ends):
    long = dict(total_timesteps=900, learning_starts=900, buffer_size=1000, eval_frequency=0, keep_checkpoint=True)
    directory = dqn_atari.train(
        make_small_args(dqn_atari, env_kwargs={}, n_step=1, end_e=1, life_loss=life_loss, **long)
    )
    length = read_scalars(directory)["charts/episodic_length"][0][0]
    discounts = load_saved_state(directory)["buffer"]["transitions"]["rows"][:length, 2]
    assert (discounts == 0).sum() == ends and discounts[-1] == 0


def test_epsilon_and_learning_rate_schedules():
    settings = dict(exploration_fraction=None, exploration_steps=198, end_e=0, learning_rate=1, learning_rate_decay=0.9)
    directory = dqn_atari.train(make_small_args(dqn_atari, train_frequency=300, keep_checkpoint=True, **settings))
    assert read_scalars(directory)["charts/epsilon"] == [(100, 0.5), (200, 0), (300, 0)]
    assert load_saved_state(directory)["agent"]["optimizer"]["lr"] == pytest.approx(0.1)


@pytest.mark.parametrize("frames", [3, 20])
def test_game_may_end_during_reset(frames):
    kwargs = {"max_num_frames_per_episode": frames}
    directory = dqn_atari.train(
        make_small_args(dqn_atari, env_id="ALE/Breakout-v5", env_kwargs=kwargs, total_timesteps=45, learning_starts=40)
    )
    assert directory.name.startswith("ALE-Breakout-v5__") and (directory / "result.json").exists()


def test_mean_frame_comes_from_the_warm_up():
    state = load_saved_state(dqn_atari.train(make_small_args(dqn_atari, total_timesteps=45, keep_checkpoint=True)))
    mean = state["buffer"]["frames"]["rows"][:42].double().mean(dim=0)  # a first frame, and 41 steps
    for network in "q_network", "target_network":
        assert (state["agent"][network]["mean_frame"] - mean).abs().max() < 1e-4 < mean.std()


@pytest.mark.parametrize(
    ("game", "settings"),
    [
        ("MsPacman", {}),
        ("Breakout", {}),
        ("Breakout", {"frame_skip": 1, "network": "nature"}),
        ("Pong", {"frame_skip": 12, "env_kwargs": {"full_action_space": True, "max_num_frames_per_episode": 1200}}),
    ],
)
def test_native_envs_equal_make_env(game, settings):
    """No-op starts and sticky actions use different generators in the two, so they are off here."""
    args = dqn_atari.Args(env_id=f"{game}NoFrameskip-v4", num_envs=2, **settings)
    preprocessing = gym.wrappers.AtariPreprocessing
    with mock.patch.object(gym.wrappers, "AtariPreprocessing", lambda env, _, **kw: preprocessing(env, 0, **kw)):
        native, reference = dqn_atari.make_vector_env(args), dqn_atari.ResumableEnvs(args, 10**9)
    assert isinstance(native, dqn_atari.NativeAtariEnvs)
    for envs in native, reference:
        envs.restart_episodes(0)
    rng, episode_count = np.random.default_rng(0), 0
    while episode_count < 3:
        assert np.array_equal(native.obs, reference.obs) and (native.episode_step == reference.episode_step).all()
        actions = rng.integers(native.single_action_space.n, size=2)
        (obs, *outcome, info), (expected_obs, *expected_outcome, expected_info) = (
            envs.step(actions) for envs in (native, reference)
        )
        assert np.array_equal(outcome, expected_outcome)
        assert all((info[key] == expected_info[key]).all() for key in ("life_lost", "raw_return", "episode_length"))
        done = outcome[1] | outcome[2]
        assert np.array_equal(obs[~done], expected_obs[~done])  # AtariPreprocessing repeats a game's last frame.
        episode_count += done.sum()


def test_native_envs_get_sticky_actions_and_no_op_starts():
    with mock.patch.object(dqn_atari.ale_py, "AtariVectorEnv", wraps=dqn_atari.ale_py.AtariVectorEnv) as constructor:
        dqn_atari.make_vector_env(dqn_atari.Args(num_envs=2, env_threads=1))
    expected = {"repeat_action_probability": 0.25, "noop_max": 30, "num_threads": 1}
    assert expected.items() <= constructor.call_args.kwargs.items()


def test_native_envs_press_fire_despite_sticky_actions():
    envs = dqn_atari.make_vector_env(dqn_atari.Args(env_id="ALE/Breakout-v5", num_envs=2))
    envs.restart_episodes(0)
    longest = max(envs.step(np.zeros(2, int))[4]["episode_length"].max() for _ in range(1_500))
    assert longest < 300


@pytest.mark.parametrize("env_kwargs", [{"mode": 1}, {"max_episode_steps": 50}])
def test_unsupported_option_selects_make_env(env_kwargs, capsys):
    envs = dqn_atari.make_vector_env(dqn_atari.Args(num_envs=2, env_kwargs=env_kwargs))
    assert isinstance(envs, dqn_atari.ResumableEnvs) and "stepping make_env" in capsys.readouterr().out


def test_edit_to_make_env_is_not_bypassed():
    wrapper = "    env = gym.wrappers.TransformReward(env, lambda _: 7.0)\n"
    script = import_patched_script(
        "dqn_atari", ("    return RecordRawReturn(env)", f"{wrapper}    return RecordRawReturn(env)")
    )
    envs = script.make_vector_env(script.Args(num_envs=2))
    envs.restart_episodes(0)
    assert envs.step(np.zeros(2, int))[1].tolist() == [7, 7]


def test_env_threads_do_not_affect_the_run():
    runs = [dqn_atari.train(make_small_args(dqn_atari, num_envs=3, env_threads=count)) for count in (1, 3)]
    is_equal = read_weights(runs[0]) == read_weights(runs[1])
    assert is_equal


def test_native_resume_restores_everything_but_the_games(capsys):
    directory = train_until_signal(dqn_atari, make_small_args(dqn_atari, num_envs=3, keep_checkpoint=True), 150)
    before = load_saved_state(directory)
    after = load_saved_state(resume(dqn_atari, directory, "--total-timesteps", 150))
    assert "new games start" in capsys.readouterr().out
    for key in "q_network", "target_network", "optimizer":
        torch.testing.assert_close(after["agent"][key], before["agent"][key], rtol=0, atol=0)
    torch.testing.assert_close(after["buffer"], before["buffer"], rtol=0, atol=0)
    assert read_json(resume(dqn_atari, directory, "--total-timesteps", 200), "result.json")["steps"] == 201


@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 1), (64, 64, 3), (3, 64, 64)])
def test_image_layouts_give_the_same_frames(shape):
    frames = [
        dqn_atari.make_env(make_toy_args(dqn_atari, "PixelEnv", {"shape": x})).reset(seed=0)[0]
        for x in (shape, (64, 64))
    ]
    assert frames[0].shape == (4, 56, 56) and frames[0].max() == 255 and np.array_equal(*frames)


def test_pixel_task_is_learned():
    settings = dict(num_envs=8, total_timesteps=2_400, learning_starts=200, buffer_size=2_400, batch_size=32)
    settings |= dict(train_frequency=8, n_step=1, gamma=0.5, eval_frequency=0, checkpoint_frequency=0)
    directory = dqn_atari.train(make_toy_args(dqn_atari, "PixelEnv", {"length": 10}, **settings))
    assert np.mean(evaluate(dqn_atari, directory, "--eval-episodes", 20)) > 9.5  # A random policy scores 5.
