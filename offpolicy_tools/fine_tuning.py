"""--init-from: start a new run from a saved model."""

from types import ModuleType
from typing import Any

import gymnasium as gym
from torch import Tensor, nn

from .migrations import LEGACY_DEFAULTS
from .state import load_state
from .stored_runs import open_run
from .wrapper_state import load_observation_statistics


def initialize_run(script: ModuleType, run: Any) -> None:
    """Load the networks and observation statistics of run.args.init_from. Optimizers and replay start empty."""
    source = open_run(run.args.init_from)
    model, agent = source.load_model(), run.get_checkpoint_state()["agent"]
    network_names = [name for name, value in vars(agent).items() if isinstance(value, nn.Module)]
    if not model["state"].keys() & network_names:
        raise gym.error.Error(f"{source.model_path}, from {source.config['script']}, has none of {network_names}.")
    for name, value in vars(agent).items():
        if name == "log_alpha" and not getattr(run.args, "autotune", True):  # SAC's temperature is then --alpha.
            continue
        # Tensors and flags belong with the weights: TD7's target range, SAC's temperature, needs_mean_frame.
        if name in model["state"] and isinstance(value, nn.Module | Tensor | bool):
            setattr(agent, name, load_state(value, model["state"][name], name))
    if new_names := [name for name in network_names if name not in model["state"]]:
        print(f"{source.model_path} has no {' or '.join(new_names)}, which therefore start from random weights.")
    for env in run.envs.envs:
        load_observation_statistics(script, env, model["wrappers"])
    source_flags = LEGACY_DEFAULTS | source.config["args"]
    if getattr(run.args, "scale_images", False) and not source_flags["scale_images"]:
        print("The model was trained without image scaling. If the observations are images, give --no-scale-images.")
    run.config["init_from"] = {
        "path": str(source.model_path),
        "run_id": model["run_id"],
        "step": model.get("step"),
        "env_id": source.config["env_id"],
    }
