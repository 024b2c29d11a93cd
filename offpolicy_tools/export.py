"""Export of a policy to ONNX or torch.export, with its preprocessing and action scaling in the graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor, nn

from .policies import Policy, load_policy
from .stored_runs import open_run
from .wrapper_state import get_outer_wrappers

SAMPLE_COUNT = 16  # observations on which the graph is compared with load_policy


def iterate_leaves(space: gym.Space, value: Any, name: str = "obs") -> Iterator[tuple[str, gym.Space, Any]]:
    """Yield each array of a nested observation with its name and space, in gymnasium.spaces.flatten's order."""
    if isinstance(space, Dict | Tuple):
        for key in space.keys() if isinstance(space, Dict) else range(len(space)):
            yield from iterate_leaves(space[key], value[key], f"{name}_{key}")  # type: ignore[index]
    else:
        yield name, space, value


def flatten_batch(space: gym.Space, obs: Tensor) -> Tensor:
    """gymnasium.spaces.flatten, for a batch of tensors."""
    if isinstance(space, Box | MultiBinary):
        return obs.reshape(obs.shape[0], -1).float()
    if isinstance(space, Discrete | MultiDiscrete):
        starts = np.ravel(space.start).tolist()
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        columns = obs.reshape(obs.shape[0], -1).split(1, dim=1)
        ranges = [torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        return torch.cat([(column == values).float() for column, values in zip(columns, ranges, strict=True)], dim=1)
    raise gym.error.Error(f"cannot export a policy with observations in {space}.")


class PolicyGraph(nn.Module):
    """A Policy as tensor operations: a batch of the user's observations -> a batch of the user's actions."""

    def __init__(self, policy: Policy, leaf_spaces: list[gym.Space], scale_images: bool) -> None:
        super().__init__()
        self.policy, self.leaf_spaces = policy, leaf_spaces
        space = policy.observation_space
        is_image = isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) > 1
        self.scale = 255 if is_image and scale_images else 1
        self.networks = nn.ModuleDict({k: x for k, x in vars(policy.agent).items() if isinstance(x, nn.Module)})

    def remove_unused_networks(self, inputs: tuple[Tensor, ...]) -> None:
        """Keep critics and target networks out of the file."""
        called_modules: set[nn.Module] = set()
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called_modules.add(module)):
            self(*inputs)
        for name, network in list(self.networks.items()):
            if called_modules.isdisjoint(network.modules()):
                del self.networks[name]

    def transform_observations(self, *leaves: Tensor) -> Tensor:
        if not self.policy.observation_wrappers:  # dqn_atari.py takes make_env's frame stacks.
            return leaves[0]
        obs = torch.cat([flatten_batch(*pair) for pair in zip(self.leaf_spaces, leaves, strict=True)], dim=1)
        obs = obs / self.scale
        for wrapper in self.policy.observation_wrappers:
            if isinstance(wrapper, gym.wrappers.NormalizeObservation):
                std = np.sqrt(wrapper.obs_rms.var + wrapper.epsilon)
                obs = ((obs - torch.tensor(wrapper.obs_rms.mean)) / torch.tensor(std)).float()
        return obs

    def forward(self, *leaves: Tensor) -> Tensor:
        output, space = self.policy.agent.predict(self.transform_observations(*leaves)), self.policy.action_space
        if isinstance(space, Discrete):
            return output.argmax(dim=1) + int(space.start)
        assert isinstance(space, Box)
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        action = (low / 2 + high / 2) + (high / 2 - low / 2) * output.reshape(-1, *space.shape)
        return action.maximum(low).minimum(high)


def collect_observations(script: ModuleType, args: Any) -> list[Any]:
    """Return observations of a random policy. Samples of an unbounded space would saturate the networks."""
    with script.make_env(args) as env:
        user_env, _ = get_outer_wrappers(script, env)
        space = user_env.observation_space
        user_env.action_space.seed(0)
        observations, done = [], True
        for seed in range(SAMPLE_COUNT):
            if done:
                obs, done = user_env.reset(seed=seed)[0], False
            else:
                obs, _, terminated, truncated, _ = user_env.step(user_env.action_space.sample())
                done = terminated or truncated
            observations.append(gym.spaces.unflatten(space, gym.spaces.flatten(space, obs).copy()))
    return observations


def build_graph(script: ModuleType, path: Path) -> tuple[PolicyGraph, dict[str, Tensor]]:
    """Return the graph and example inputs, after checking that it gives what load_policy gives."""
    args, policy = open_run(path).load_args(script), load_policy(script, path)
    space, observations = policy.observation_space, collect_observations(script, args)
    batch = concatenate(space, observations, create_empty_array(space, len(observations)))
    leaves = list(iterate_leaves(space, batch))
    inputs = {name: torch.from_numpy(array) for name, _, array in leaves}
    graph = PolicyGraph(policy, [leaf_space for _, leaf_space, _ in leaves], getattr(args, "scale_images", False))

    expected_obs = np.stack([policy.transform_observation(obs) for obs in observations])
    actual_obs = graph.transform_observations(*inputs.values())
    if not (
        actual_obs.shape == expected_obs.shape
        and np.allclose(actual_obs, expected_obs, rtol=1e-4, atol=1e-5)
        and np.allclose(graph(*inputs.values()), policy(batch), rtol=1e-4, atol=1e-5)
    ):
        raise gym.error.Error(
            "make_env or select_actions has a transformation that export cannot reproduce. It supports flattening, "
            "image scaling, NormalizeObservation and action rescaling. Move any other into Agent.predict."
        )
    graph.remove_unused_networks(tuple(inputs.values()))
    return graph.eval(), inputs


@contextmanager
def silence_exporter() -> Iterator[None]:
    """The ONNX exporter warns about torchvision and about its own deprecations."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def export_policy(script: ModuleType, path: Path, output_path: Path) -> dict[str, Tensor]:
    """Write the policy of a run directory or model file to output_path, and return example inputs by name."""
    if output_path.suffix not in (".onnx", ".pt2"):
        raise gym.error.Error(f"--out {output_path} must end in .onnx or .pt2.")
    graph, inputs = build_graph(script, path)
    examples = tuple(inputs.values())
    batch_axis = {0: torch.export.Dim.DYNAMIC}
    with silence_exporter():
        program = torch.export.export(graph, examples, dynamic_shapes=((batch_axis,) * len(examples),))
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if output_path.suffix == ".pt2":
            torch.export.save(program, output_path)
        else:
            names: Any = {"input_names": list(inputs), "output_names": ["action"]}
            torch.onnx.export(program, f=output_path, external_data=False, verbose=False, **names)
    return inputs
