"""What a sweep reads from a training script of any stored format: its flags, its code and its replay size."""

import contextlib
import importlib.util
import io
import json
import math
import re
import sys
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from plots.errors import InputError
from plots.output import warn

# Users keep copies of a script for years. In those of formats 1 and 2, RUNTIME_FLAGS is FREE_FLAGS; and
# collect_source_files is `sources` in format 2, and absent in format 1.
SCRIPT_PATTERNS = [rb"(?m)^(RUNTIME|FREE)_FLAGS\b", rb"(?m)^def parse_args\b", rb"(?m)^class Args\b"]


def locate_script(script: str) -> Path:
    """A user's script has a full path. One of the project's is in the checkout, or installed."""
    module_name = script.removesuffix(".py")
    spec = importlib.util.find_spec(module_name) if module_name.isidentifier() else None
    path = Path(spec.origin if spec and spec.origin else script)
    if not path.is_file():
        raise InputError(f"there is no script {script}. Check its path.")
    source = path.read_bytes()  # Checked as text, since importing a foreign script might start its training.
    if not all(re.search(pattern, source) for pattern in SCRIPT_PATTERNS):
        raise InputError(f"{script} lacks Args, parse_args or RUNTIME_FLAGS. Start from a copy of a training script.")
    return path


@cache
def import_script(script: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"swept_{len(sys.modules)}", script)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(script.parent))  # As when it runs: it may import a module beside it.
    spec.loader.exec_module(module)
    return module


def get_flag_names(script: Path) -> set[str] | None:
    """None if the script cannot be imported."""
    try:
        return {field.name for field in fields(import_script(script).Args)}
    except (Exception, SystemExit):
        return None


def get_runtime_flags(script: Path) -> set[str]:
    module = import_script(script)
    return set(module.RUNTIME_FLAGS if hasattr(module, "RUNTIME_FLAGS") else module.FREE_FLAGS)


def serialize_args(args: Any) -> dict[str, Any]:
    """A script's Args, as config.json stores them."""
    return json.loads(json.dumps(asdict(args), default=str))


def collect_environment_sources(script: Path, args: Any) -> dict[str, bytes] | None:
    """The user's environment module as a new run would store it, or None if it cannot be imported."""
    module = import_script(script)
    collect = getattr(module, "collect_source_files", None) or getattr(module, "sources", None)
    if collect is None:
        return {}
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The module's output is not one of a dry run's commands.
            return {name: code for name, code in collect(args).items() if name != "script.py"}
    except (Exception, SystemExit):  # The run fails by itself, and its log has the cause.
        return None


@cache
def estimate_step_bytes(script: Path, env_id: str, env_kwargs: str) -> int | None:
    """The size of one step in the replay buffer, or None if the environment cannot be created here."""
    module = import_script(script)
    try:
        args = module.parse_args(["--env-id", env_id, "--env-kwargs", env_kwargs])
        with contextlib.redirect_stdout(io.StringIO()), module.make_env(args) as env:
            observation_shape = env.observation_space.shape
            action_shape = env.action_space.shape
    except (Exception, SystemExit) as error:
        warn(f"Cannot create {env_id} to estimate its memory: {error}")
        return None
    if hasattr(args, "frame_skip"):  # Of a frame stack, only the newest frame is stored, at a byte per pixel.
        return math.prod(observation_shape) // min(observation_shape) + 30
    return 4 * (2 * math.prod(observation_shape) + math.prod(action_shape) + 4)
