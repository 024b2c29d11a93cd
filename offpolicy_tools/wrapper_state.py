"""Loading a model's wrapper statistics into an environment."""

from types import ModuleType
from typing import Any

import gymnasium as gym

from .state import load_state


def get_outer_wrappers(script: ModuleType, env: gym.Env) -> tuple[gym.Wrapper, dict[str, gym.Wrapper]]:
    """Return the outermost RecordRawReturn, which has the user's spaces, and the wrappers outside it, in order."""
    outer_wrappers: dict[str, gym.Wrapper] = {}
    for name, wrapper in script.get_wrappers(env).items():
        outer_wrappers[name] = wrapper
        if isinstance(wrapper, script.RecordRawReturn):
            user_env, outer_wrappers = wrapper, {}
    return user_env, outer_wrappers


def load_wrapper_state(script: ModuleType, env: gym.Env, saved: dict[str, Any]) -> None:
    """Load every wrapper's state, for the environment that the model was trained on."""
    wrappers = script.get_wrappers(env)
    if missing_names := [name for name, state in saved.items() if state and name not in wrappers]:
        raise gym.error.Error(f"that run had the wrappers {missing_names}, which make_env lacks. Use its script.py.")
    load_state(wrappers, {name: state for name, state in saved.items() if state})


def load_observation_statistics(script: ModuleType, env: gym.Env, saved: dict[str, Any]) -> None:
    """Load only what the networks' inputs depend on. The rest, such as a time limit, belongs to the new environment."""
    _, outer_wrappers = get_outer_wrappers(script, env)
    names = {name for name, wrapper in outer_wrappers.items() if isinstance(wrapper, gym.ObservationWrapper)}
    names |= {name for name in [*saved, *script.get_wrappers(env)] if name.startswith("NormalizeObservation ")}
    if new_names := [name for name in names - saved.keys() if name.startswith("NormalizeObservation ")]:
        raise gym.error.Error(f"the model was trained without the wrappers {new_names}, which change its inputs.")
    load_wrapper_state(script, env, {name: saved[name] for name in names & saved.keys()})
