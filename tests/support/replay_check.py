"""A DQN buffer, compared with a plain list of complete transitions."""

from itertools import count

import gymnasium as gym
import numpy as np
from helpers import CPU, get_script_name

GAMMA = 0.5  # Its powers are exact, so the comparison can be too.


def make_empty_buffer(script, num_envs=1, **settings):
    """Return a buffer for observations of four numbers, and their shape."""
    space = gym.spaces.Box(0, 255, (4, 1, 1) if get_script_name(script) == "dqn_atari" else (4,))
    args = script.Args(num_envs=num_envs, **settings)
    return script.ReplayBuffer(args, space, gym.spaces.Discrete(5), CPU), space.shape


def generate_steps(episodes, frame_ids, n_step):
    """Yield each step's arguments for add, and every transition so far as the buffer must hold it."""
    expected = []
    for length, terminates in episodes:
        stacks, rewards, start = [[next(frame_ids)] * 4], [], len(expected)
        for step in range(length):
            stacks.append([*stacks[-1][1:], next(frame_ids)])
            rewards.append(stacks[-1][-1] % 7 - 3.0)
            terminated = terminates and step == length - 1
            del expected[start:]
            for first in range(step + 1):
                end = min(first + n_step, step + 1)
                reward = sum(GAMMA**k * value for k, value in enumerate(rewards[first:end]))
                discount = 0.0 if terminated and end == length else GAMMA ** (end - first)
                expected.append((*stacks[first], stacks[first][-1] % 5, reward, discount, *stacks[end]))
            discount = 0.0 if terminated else GAMMA
            yield (stacks[-2], stacks[-2][-1] % 5, rewards[-1], discount, stacks[-1], step), expected


def compare_with_list(script, episodes, size_per_env, n_step, num_envs):
    """Each environment has the same episodes in a different order, and its own range of frame values."""
    settings = dict(buffer_size=size_per_env * num_envs, n_step=n_step, batch_size=1200)
    buffer, shape = make_empty_buffer(script, num_envs, **settings)
    orders = [episodes[index:] + episodes[:index] for index in range(num_envs)]
    generators = [generate_steps(order, count(85 * index), n_step) for index, order in enumerate(orders)]
    for steps in zip(*generators, strict=True):
        obs, action, reward, discount, next_obs, episode_step = map(np.array, zip(*(x for x, _ in steps), strict=True))
        obs, next_obs = (np.uint8(stacks).reshape(-1, *shape) for stacks in (obs, next_obs))
        buffer.add(obs, action, reward, discount, next_obs, episode_step)
        sampled = set(map(tuple, np.hstack([x.flatten(1).numpy() for x in buffer.sample()[:5]]).tolist()))
        if get_script_name(script) == "dqn_atari":  # An episode's first frame takes a slot too.
            required = {row for _, rows in steps for row in rows if row[3] >= rows[-1][-1] - size_per_env}
            assert required <= sampled <= {row for _, rows in steps for row in rows}
        else:
            assert sampled == {row for _, rows in steps for row in rows[-size_per_env:]}
