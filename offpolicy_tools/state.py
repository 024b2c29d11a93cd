"""The inverse of a script's serialize_state."""

import copy
from itertools import zip_longest
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor, nn

STATE_SETTERS = "load_state_dict", "set_state", "setstate"


def load_state(target: Any, saved: Any, name: str = "state") -> Any:
    """Load saved into target, in place where its type allows that, and return the result."""
    if isinstance(target, nn.Module):
        check_shapes(target, saved, name)
    if setters := [setter for setter in STATE_SETTERS if hasattr(target, setter)]:
        getattr(target, setters[0])(load_state(None, saved))
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = load_state(None, saved)
    elif isinstance(target, Tensor) and isinstance(saved, Tensor):
        target.data = saved.to(target.device, copy=True)
    elif isinstance(saved, list | tuple):
        pairs = zip_longest(list(target or ())[: len(saved)], saved)
        items = [load_state(item, saved_item, name) for item, saved_item in pairs]
        return type(target)(items, target.maxlen) if hasattr(target, "maxlen") else type(saved)(items)
    elif not isinstance(saved, dict):
        return copy.deepcopy(saved)
    elif saved.keys() == {"ndarray"}:
        return saved["ndarray"].numpy().copy()[()]  # [()] converts an array without axes to a scalar.
    elif saved.keys() == {"rows"} and isinstance(target, Tensor | np.ndarray):  # The used part of a replay table.
        target[: len(saved["rows"])] = saved["rows"]
    else:
        target = {} if target is None else target
        fields = target if isinstance(target, dict) else vars(target)
        fields.update({key: load_state(fields.get(key), value, f"{name}.{key}") for key, value in saved.items()})
    return target


def check_shapes(network: nn.Module, saved: dict[str, Any], name: str) -> None:
    """Raise an error that names the first tensor that is absent from either side, or whose shape differs."""
    current = network.state_dict()
    for key in {**current, **saved}:
        current_shape, saved_shape = (describe_shape(tensors, key) for tensors in (current, saved))
        if current_shape != saved_shape:
            raise gym.error.Error(
                f"{name}.{key} is {saved_shape} in the saved file, but {current_shape} in this network. "
                "The spaces, the architecture flags and the script's networks must match."
            )


def describe_shape(tensors: dict[str, Any], key: str) -> str:
    return f"of shape {tuple(getattr(tensors[key], 'shape', ()))}" if key in tensors else "absent"
