"""load_policy: a saved model as a function from the user's observations to the user's actions."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate

from .state import load_state
from .stored_runs import open_run
from .wrapper_state import get_outer_wrappers, load_wrapper_state

# These wrappers change neither observations nor actions.
NEUTRAL_WRAPPERS = gym.RewardWrapper, gym.wrappers.NormalizeReward, gym.wrappers.TimeLimit


@dataclass
class Policy:
    """Takes one observation, or a batch with a leading axis as a vector environment gives it."""

    agent: Any
    observation_space: gym.Space
    action_space: gym.Space
    observation_wrappers: list[gym.ObservationWrapper]  # innermost first
    action_wrappers: list[gym.ActionWrapper]  # outermost first

    def __call__(self, obs: Any) -> Any:
        batch_size = get_batch_size(self.observation_space, obs)
        if batch_size is None:
            return self.select_actions([obs])[0]
        observations = list(iterate(batch_space(self.observation_space, batch_size), obs))
        return np.array(self.select_actions(observations), self.action_space.dtype)

    def select_actions(self, observations: list[Any]) -> list[Any]:
        actions = self.agent.select_actions(np.stack([self.transform_observation(obs) for obs in observations]))
        return [self.transform_action(action) for action in actions]

    def transform_observation(self, obs: Any) -> Any:
        for wrapper in self.observation_wrappers:
            obs = wrapper.observation(obs)
        return obs

    def transform_action(self, action: Any) -> Any:
        for wrapper in self.action_wrappers:
            action = wrapper.action(action)
        return action.item() if isinstance(action, np.integer) else action


def get_batch_size(space: gym.Space, obs: Any) -> int | None:
    """Return the length of obs's batch axis, or None if obs is a single observation."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        key: Any = next(iter(space.keys())) if isinstance(space, gym.spaces.Dict) else 0
        return get_batch_size(space[key], obs[key])
    if space.shape is None:  # as for Text
        return len(obs) if isinstance(obs, tuple | list) else None
    if np.ndim(obs) == len(space.shape) + 1 and np.shape(obs)[1:] == space.shape:
        return len(obs)
    if np.size(obs) != np.prod(space.shape):
        raise gym.error.Error(f"obs has shape {np.shape(obs)}, but the policy takes {space.shape} or a batch of those.")
    return None


def load_agent(script: ModuleType, args: Any, env: gym.Env, model: dict[str, Any], device: torch.device) -> Any:
    with torch.random.fork_rng(devices=[]):  # Initializing the networks must not change the caller's random numbers.
        agent = script.Agent(replace(args, compile=False), env.observation_space, env.action_space, device)
    return load_state(agent, model["state"], "agent")


def load_policy(script: ModuleType, path: str | Path) -> Policy:
    stored = open_run(path)
    args = replace(stored.load_args(script), cuda=False, precision="fp32")
    model = stored.load_model()
    stored.warn_if_changed(script)
    with script.make_eval_env(args, {}) as env:
        load_wrapper_state(script, env, model["wrappers"])
        agent = load_agent(script, args, env, model, torch.device("cpu"))
    user_env, outer_wrappers = get_outer_wrappers(script, env)
    for name, wrapper in script.get_wrappers(env).items():
        is_applicable = isinstance(wrapper, (gym.ObservationWrapper, gym.ActionWrapper, *NEUTRAL_WRAPPERS))
        if name in outer_wrappers and not is_applicable:
            raise gym.error.Error(f"a policy cannot apply {name}: it is not an ObservationWrapper or ActionWrapper.")
        if name not in outer_wrappers and isinstance(wrapper, gym.wrappers.NormalizeObservation):
            raise gym.error.Error("your gym.make would reset the statistics. Move NormalizeObservation to make_env.")
    return Policy(
        agent,
        user_env.observation_space,
        user_env.action_space,
        [wrapper for wrapper in outer_wrappers.values() if isinstance(wrapper, gym.ObservationWrapper)],
        [wrapper for wrapper in reversed(outer_wrappers.values()) if isinstance(wrapper, gym.ActionWrapper)],
    )
