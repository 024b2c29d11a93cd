"""Tiny environments whose values can be worked out by hand."""

import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

ACTIONS = {
    "discrete": lambda: Discrete(2),
    "offset": lambda: Discrete(3, start=-1),
    "box": lambda: Box(-1, 1, (1,)),
    "asymmetric": lambda: Box(np.float32([0, -10]), np.float32([1, 30])),
    "unbounded": lambda: Box(-np.inf, np.inf, (1,)),
    "multi": lambda: gym.spaces.MultiDiscrete([2, 2]),
}


class CounterEnv(gym.Env):
    """Whatever the action, step t gives `reward` and shows t. The same array is reused for every observation."""

    def __init__(self, actions="discrete", length=3, ending="terminated", reward=1.0, bad_step=None, bad="reward"):
        self.action_space, self.observation_space = ACTIONS[actions](), Box(-np.inf, np.inf, (1,))
        self.length, self.ending, self.reward, self.bad_step, self.bad = length, ending, reward, bad_step, bad
        self.obs, self.actions = np.zeros(1, np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.t += 1
        self.obs[0], reward = self.t, self.reward
        if len(self.actions) == self.bad_step:
            if self.bad == "exception":
                raise ConnectionResetError("the simulator crashed")
            self.obs[0], reward = (np.nan, reward) if self.bad == "obs" else (self.t, np.nan)
        over = self.t == self.length
        return self.obs, reward, over and self.ending == "terminated", over and self.ending == "truncated", {}


class ConstantStateEnv(CounterEnv):
    """One state that gives 1 for ever, cut off every three steps: Q is 1 / (1 - gamma)."""

    def step(self, action):
        _, reward, _, _, info = super().step(action)
        return np.zeros(1, np.float32), reward, False, self.t == 3, info


class QuadraticRewardEnv(CounterEnv):
    """One step, which gives the more, the nearer the action is to (0.75, 0)."""

    def step(self, action):
        super().step(action)
        return self.obs, -float(np.square((action - [0.75, 0]) / [0.5, 20]).sum()), True, False, {}


class UnseededEnv(CounterEnv):
    """It ignores its seed, as a simulator on another machine may seem to."""

    def reset(self, *, seed=None, options=None):
        self.noise = np.random.default_rng().random()
        return super().reset(seed=seed)

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + np.float32(self.noise), *rest


class GlobalRandomEnv(CounterEnv):
    """It samples from the global generators, as much research code does."""

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + np.float32(np.random.rand() + random.random()), *rest


class CurriculumEnv(CounterEnv):
    """It gives more once it has been through 20 episodes."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.reward = 1.0 if self.episodes <= 20 else 2.0
        return super().reset(seed=seed)


class SingleInstanceEnv(CounterEnv):
    busy = False

    def __init__(self, **options):
        if SingleInstanceEnv.busy:
            raise RuntimeError("the simulator is in use")
        super().__init__(**options)
        SingleInstanceEnv.busy = True

    def close(self):
        SingleInstanceEnv.busy = False


class SharedStateEnv(CounterEnv):
    """Every instance drives one simulator."""

    world = {}
    t = property(lambda self: self.world["t"], lambda self, t: self.world.update(t=t))


class ArrayRewardEnv(CounterEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.float32([reward]), *rest


class CustomSpaceEnv(CounterEnv):
    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = gym.spaces.Dict(position=self.observation_space, mission=gym.Space())


class WrongShapeEnv(CounterEnv):
    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = Box(0, 9, (2,))


class RequiredArgumentEnv(CounterEnv):
    def __init__(self, size, actions="discrete"):
        super().__init__(actions)


class RenderableEnv(CounterEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, **options):
        super().__init__(**options)
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), self.t, np.uint8)


class LargeOffsetEnv(CounterEnv):
    """Its observations lie near 1000, so that a network gets very different inputs if they are not normalized."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + 1000, {}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs + 1000 + np.float32(self.np_random.random()), reward, *rest


class SubnormalEnv(CounterEnv):
    """Its float32 state halves at each step, so it is subnormal from step 127 to step 149."""

    def reset(self, *, seed=None, options=None):
        self.state = np.ones(1, np.float32)
        return self.state, {}

    def step(self, action):
        self.state = self.state * np.float32(0.5)
        return self.state, 0.0, False, False, {}


class RandomLengthEnv(CounterEnv):
    """Episodes last 1 to 6 steps, and end either way. The observation is the number of steps left."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 7))
        self.ending = "terminated" if self.length % 2 else "truncated"
        return np.float32([self.length]), {}

    def step(self, action):
        _, reward, terminated, truncated, _ = super().step(action)
        info = {"is_success": True} if terminated else {}
        return np.float32([self.length - self.t]), reward, terminated, truncated, info


class PixelEnv(CounterEnv):
    """A bright square is on the left or the right. Action 0 or 1 earns a reward of 1 if it names that side."""

    def __init__(self, shape=(64, 64, 3), **options):
        super().__init__(**options)
        self.observation_space = Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_image(), {}

    def sample_image(self):
        self.side, row = self.np_random.integers(2), self.np_random.integers(48)
        image = np.zeros(self.observation_space.shape, np.uint8)
        channels_last = np.moveaxis(image, 0, -1) if image.shape[0] == 3 else image
        channels_last[row : row + 16, 8 + 32 * self.side : 24 + 32 * self.side] = 255
        return image

    def step(self, action):
        _, _, *rest = super().step(action)
        reward = float(np.all(action == self.side))
        return self.sample_image(), reward, *rest


class DictEnv(CounterEnv):
    def __init__(self, **options):
        super().__init__(**options)
        parts = {"cell": Discrete(3, start=1), "gears": gym.spaces.MultiDiscrete([2, 3]), "speed": Box(-1, 1, (2, 2))}
        self.observation_space = gym.spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


def make_normalized_env(**options):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(LargeOffsetEnv(**options)))


for environment in (CounterEnv, *CounterEnv.__subclasses__()):
    gym.register(f"{environment.__name__}-v0", entry_point=environment, disable_env_checker=True)
gym.register("NormalizedEnv-v0", entry_point=make_normalized_env, disable_env_checker=True)
