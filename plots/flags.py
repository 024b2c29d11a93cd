"""How the training scripts' flags are classified and formatted."""

import json
import re
from typing import Any

# Flags that do not define the experiment. Importing the scripts' own list would load torch; a test compares the two.
RUNTIME_FLAGS = {
    "capture_video",
    "checkpoint_frequency",
    "compile",
    "cuda",
    "env_threads",
    "evaluate",
    "keep_checkpoint",
    "render",
    "resume",
    "runs_dir",
    "save_model",
    "threads",
    "torch_deterministic",
    "track",
    "wandb_entity",
    "wandb_project_name",
}
# The flags that Q4 and Q6 tune, each with the title of its panel.
Q4_FLAGS = {
    "learning_rate": "Learning rate",
    "updates_per_step": "Updates per step",
    "actor_learning_rate": "Actor learning rate",
    "critic_learning_rate": "Critic learning rate",
    "policy_frequency": "Critic updates per actor update",
}
Q6_FLAGS = {
    "policy_noise": "Target noise",
    "critic_hidden_sizes": "Critic hidden sizes",
    "policy_frequency": Q4_FLAGS["policy_frequency"],
}


def to_argv(flags: dict[str, Any]) -> list[str]:
    """The command-line arguments that set these values."""
    argv = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list | tuple):
            argv += [f"--{name}", *map(str, value)]
        else:
            argv += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return argv


def format_flags(flags: dict[str, Any]) -> str:
    return " ".join(to_argv(flags))


def affects_training(flag: str) -> bool:
    """False for the flags that set only a run's length, evaluation or precision."""
    return not re.match("total_timesteps|eval_|precision", flag)


def is_smoke_run(flags: dict[str, Any]) -> bool:
    """Whether a run trains for at most 100 steps, and so shows only that the code runs."""
    return "learning_starts" in flags and flags["total_timesteps"] - (flags["learning_starts"] or 0) <= 100
