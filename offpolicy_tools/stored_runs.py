"""Locating, validating and reading a run's files."""

import json
import pickle
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import torch

from .migrations import FORMAT_VERSION, LEGACY_DEFAULTS, migrate_model


@dataclass
class StoredRun:
    """A run directory, or a model file that may have been copied away from one."""

    directory: Path
    model_path: Path
    config_path: Path  # config.json, or the model file that holds a copy of it
    config: dict[str, Any]

    def load_model(self) -> dict[str, Any]:
        return migrate_model(self.load_file(self.model_path))

    def load_file(self, path: Path) -> dict[str, Any]:
        saved = read_tensors(path)
        if saved.get("run_id") != self.config["run_id"]:
            raise gym.error.Error(f"{path} belongs to another run than {self.config_path}.")
        return saved

    def load_args(self, script: ModuleType) -> Any:
        """Return the run's arguments, after checking that script is the one that trained it."""
        if Path(str(script.__file__)).name not in (self.config["script"], "script.py") and self.has_changed(script):
            raise gym.error.Error(
                f"{self.config_path} was written by {self.config['script']}. Use that script, or the run's script.py."
            )
        flags = LEGACY_DEFAULTS | self.config["args"]
        return script.Args(**{field.name: flags[field.name] for field in fields(script.Args) if field.name in flags})

    def has_changed(self, script: ModuleType) -> bool:
        return self.config["script_hash"] != script.compute_hash(script.SOURCE)

    def warn_if_changed(self, script: ModuleType) -> None:
        if self.has_changed(script):
            print("The script has changed since this run began. The original is script.py in the run directory.")

    def check_args(self, script: ModuleType, requested_args: Any, may_differ: Collection[str]) -> None:
        """Reject arguments that would make this run a different experiment."""
        stored_args = self.load_args(script)
        for name, value in vars(requested_args).items():
            if name not in {*script.RUNTIME_FLAGS, *may_differ} and value != getattr(stored_args, name):
                flag = f"--{name.replace('_', '-')}"
                raise gym.error.Error(
                    f"{flag} {value} conflicts with the stored value {getattr(stored_args, name)} "
                    f"in {self.config_path}. Omit {flag} or start a new run."
                )


def open_run(path: str | Path) -> StoredRun:
    """Open a run directory, any file in one, or a model file anywhere."""
    path = Path(path).expanduser()
    has_file_name = path.is_file() or (path.suffix == ".pt" and not path.is_dir())
    directory = path.parent if has_file_name else path
    is_model = has_file_name and path.name not in ("checkpoint.pt", "config.json", "result.json", "script.py")
    if is_model and (config := read_tensors(path).get("config")):
        run = StoredRun(directory, path, path, config)
    else:
        config_path = directory / "config.json"
        run = StoredRun(directory, path if is_model else directory / "model.pt", config_path, read_config(config_path))
    if run.config["format"] > FORMAT_VERSION:
        raise gym.error.Error(
            f"{run.config_path} has format {run.config['format']}, which is newer. Upgrade offpolicy."
        )
    return run


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise gym.error.Error(f"cannot read {path}: {error}") from None
    if not (isinstance(config, dict) and {"format", "run_id", "script", "args"} <= config.keys()):
        raise gym.error.Error(f"{path} is not the config of an offpolicy run.")
    return config


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums.
            if corrupt_member := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {corrupt_member} is wrong")
        return torch.load(path, weights_only=True, mmap=True)
    except OSError as error:
        raise gym.error.Error(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise gym.error.Error(f"{path} is corrupt, or not an offpolicy file: {str(error).splitlines()[0]}") from None


def load_default_args(script: ModuleType, args: Any) -> Any:
    """Return the defaults for a command line that has --resume or --evaluate."""
    if args.resume and args.evaluate:
        raise gym.error.Error("give --resume or --evaluate, not both.")
    if args.init_from:
        raise gym.error.Error("--init-from starts a new run, so it cannot be combined with --resume or --evaluate.")
    stored_args = open_run(args.resume or args.evaluate).load_args(script)
    stored_args.capture_video = stored_args.capture_video and not args.evaluate
    stored_args.render = False
    return stored_args
