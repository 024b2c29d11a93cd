"""Learned values against the truth."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import get_script_name, make_toy_args, read_scalars, train_agent

import ddpg_continuous
import dqn_lunar
import gridworld
import sac_continuous
import td3_continuous
import td7_continuous

CONTINUOUS = [ddpg_continuous, td3_continuous, td7_continuous]
VECTOR = pytest.mark.parametrize("script", [dqn_lunar, *CONTINUOUS], ids=get_script_name)


def run_value_iteration(table, gamma):
    """table[state][action] lists (probability, next state, reward, terminated), as in Gymnasium's toy worlds."""
    q = np.zeros((16, 4))
    for _ in range(3000):
        v = q.max(axis=1)
        for s, a in np.ndindex(q.shape):
            q[s, a] = sum(p * (r + gamma * v[n] * (not done)) for p, n, r, done in table[s][a])
    return q


def build_gridworld_table():
    env, table = gridworld.GridWorld(), {state: {} for state in range(16)}
    for state, action in np.ndindex(16, 4):
        env.cell = state
        table[state][action] = [(1, *env.step(action)[:3])]
    return table


def test_gridworld_optimal_return_is_12_6():
    q, env = run_value_iteration(build_gridworld_table(), 0.99), gym.make("GridWorld-v0")
    state, total, ended = env.reset()[0], 0, [False]
    while not any(ended):
        state, reward, *ended, _ = env.step(q[state].argmax())
        total += reward
    assert (total, state, ended) == (pytest.approx(12.6), 3, [False, True])


@pytest.mark.parametrize(
    ("env_id", "tolerance", "flags"),
    [
        ("gridworld:GridWorld-v0", 0.1, {}),
        ("gridworld:GridWorld-v0", 0.1, {"double_q": True, "prioritized": True}),
        ("FrozenLake-v1", 0.06, {"double_q": True}),
    ],
)
def test_q_matches_value_iteration(env_id, tolerance, flags):
    settings = dict(env_id=env_id, gamma=0.9, end_e=1, hidden_sizes=(64,), layer_norm=False, **flags)
    settings |= dict(total_timesteps=40_000, learning_starts=32_000, batch_size=512, learning_rate=3e-3)
    settings |= dict(train_frequency=4, target_network_frequency=100, eval_frequency=0, compile=False, cuda=False)
    agent = train_agent(dqn_lunar, dqn_lunar.Args(**settings))[1]
    table = build_gridworld_table() if "Grid" in env_id else gym.make(env_id).unwrapped.P
    states = list(range(15)) if "Grid" in env_id else [0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14]  # not holes or goals
    learned = agent.predict_q_values(np.eye(16, dtype=np.float32))
    error = (learned - run_value_iteration(table, 0.9))[states]
    assert np.sqrt(np.mean(error**2)) < tolerance


def get_fast_settings(script):
    sizes = ["hidden_sizes"] if script is dqn_lunar else ["actor_hidden_sizes", "critic_hidden_sizes"]
    own = dict(train_frequency=1, target_network_frequency=20) if script is dqn_lunar else dict(tau=0.1)
    own = dict(target_network_frequency=20) if script is td7_continuous else own
    return dict(total_timesteps=900, batch_size=32, learning_rate=5e-3, **own, **dict.fromkeys(sizes, (32,)))


def predict_value(agent, obs):
    batch = np.float32([[obs]])
    return np.max(agent.predict_q_values(batch) if hasattr(agent, "q_network") else agent.predict_values(batch))


@VECTOR
def test_values_stop_at_termination(script):
    _, agent = train_agent(script, make_toy_args(script, gamma=0.5, **get_fast_settings(script)))
    assert [predict_value(agent, t) for t in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.1)


@VECTOR
def test_values_bootstrap_at_a_time_limit(script):
    directory, agent = train_agent(
        script, make_toy_args(script, "ConstantStateEnv", gamma=0.8, **get_fast_settings(script))
    )
    assert predict_value(agent, 0) == pytest.approx(5, abs=0.15)
    assert read_scalars(directory)["eval/q_bias"][-1][1] == pytest.approx(0, abs=0.1)


@VECTOR
@pytest.mark.parametrize(("ending", "returns"), [("terminated", [1.75, 1.5, 1]), ("truncated", [3, 4, 6])])
def test_q_bias_matches_a_worked_example(script, ending, returns, monkeypatch):
    monkeypatch.setattr(script.Agent, "predict_q_values", lambda *_: np.float32([[10, 10]]), raising=False)
    monkeypatch.setattr(script.Agent, "predict_values", lambda _, rows: [10] * len(rows), raising=False)
    directory = script.train(make_toy_args(script, options={"ending": ending}, gamma=0.5, total_timesteps=1))
    assert json.loads((directory / "result.json").read_text())["final_q_bias"] == pytest.approx(10 - np.mean(returns))


@pytest.mark.parametrize("script", [*CONTINUOUS, sac_continuous], ids=get_script_name)
def test_actor_finds_the_optimal_action(script):
    settings = get_fast_settings(script) | dict(
        total_timesteps=1500, learning_starts=500, buffer_size=2000, policy_frequency=2
    )
    _, agent = train_agent(script, make_toy_args(script, "QuadraticRewardEnv", {"actions": "asymmetric"}, **settings))
    assert agent.select_actions(np.float32([[0]]))[0] == pytest.approx([0.5, -0.5], abs=0.2)
