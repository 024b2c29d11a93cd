"""load_policy."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import evaluate, import_patched_script, insert_code, make_small_args, make_toy_args, train_agent

import ddpg_continuous
import dqn_atari
import dqn_lunar
import sac_continuous
import td3_continuous


@pytest.mark.parametrize(
    ("script", "env_id", "options", "to_user_action"),
    [
        (td3_continuous, "Pendulum-v1", {}, lambda action: 2 * action),
        (ddpg_continuous, "toy_envs:CounterEnv-v0", {"actions": "asymmetric"}, lambda x: [0.5, 10] + x * [0.5, 20]),
        (sac_continuous, "toy_envs:DictEnv-v0", {"actions": "box"}, lambda action: action),
        (dqn_lunar, "toy_envs:CounterEnv-v0", {"actions": "offset"}, lambda action: action - 1),
        (dqn_lunar, "Blackjack-v1", {}, lambda action: action),
        (dqn_lunar, "FrozenLake-v1", {}, lambda action: action),
        (dqn_atari, "MsPacman-v0", {"max_num_frames_per_episode": 400}, lambda action: action),
    ],
)
def test_load_policy_uses_original_spaces_singly_and_in_batches(script, env_id, options, to_user_action):
    args = make_small_args(script, env_id=env_id, env_kwargs=options, total_timesteps=60)
    directory, agent = train_agent(script, args)
    user_env = script.make_env(args) if script is dqn_atari else gym.make(env_id, **options)
    rng_state = torch.get_rng_state()
    policy = script.load_policy(str(directory))
    assert torch.equal(rng_state, torch.get_rng_state())

    observations = [user_env.reset(seed=seed)[0] for seed in range(3)]
    agent_obs = np.stack([script.make_env(args).reset(seed=seed)[0] for seed in range(3)])
    expected = to_user_action(agent.select_actions(agent_obs))
    actions = [policy(obs) for obs in observations]
    assert all(map(user_env.action_space.contains, actions))
    assert np.array(actions) == pytest.approx(expected, abs=1e-5)
    space = user_env.observation_space
    assert policy(concatenate(space, observations, create_empty_array(space, 3))) == pytest.approx(expected, abs=1e-5)


def test_load_policy_reads_a_copied_model():
    directory = td3_continuous.train(make_small_args(td3_continuous, total_timesteps=60))
    obs = np.linspace(-1, 1, 11)
    expected = td3_continuous.load_policy(directory)(obs)
    shutil.copy(directory / "best_model.pt", "hopper.pt")
    shutil.rmtree("runs")
    policy = td3_continuous.load_policy("hopper.pt")
    assert np.array_equal(policy(obs), expected)
    with pytest.raises(gym.error.Error, match=r"shape \(2, 5\), but the policy takes \(11,\)"):
        policy(np.zeros((2, 5)))


def test_load_policy_applies_frozen_normalization():
    edit = insert_code("make_env", "env = gym.wrappers.NormalizeObservation(env)")
    script = import_patched_script("td3_continuous", edit)
    directory, agent = train_agent(script, make_toy_args(script, "LargeOffsetEnv"))
    rms = torch.load(directory / "model.pt")["wrappers"]["NormalizeObservation 0"]["obs_rms"]
    normalized = ((1003 - rms["mean"]["ndarray"]) / rms["var"]["ndarray"].sqrt()).float().numpy()
    policy, expected = script.load_policy(directory), agent.select_actions(normalized[None]).item()
    assert [policy(np.float32([1003])).item() for _ in range(50)] == pytest.approx([expected] * 50, abs=1e-4)
    with pytest.raises(gym.error.Error, match="NormalizeObservation 0.*make_env lacks"):
        evaluate(td3_continuous, directory)


def test_load_policy_rejects_wrappers_that_it_cannot_apply():
    with pytest.raises(gym.error.Error, match="Move NormalizeObservation to make_env"):
        dqn_lunar.load_policy(dqn_lunar.train(make_toy_args(dqn_lunar, "NormalizedEnv")))
    script = import_patched_script("dqn_lunar", insert_code("make_env", "env = gym.Wrapper(env)"))
    with pytest.raises(gym.error.Error, match="cannot apply Wrapper 0"):
        script.load_policy(script.train(make_toy_args(script, total_timesteps=1)))
