"""Remove one machine's paths from the metadata of a run that is shared."""

from pathlib import Path, PureWindowsPath
from typing import Any

from .output import warn
from .readers.native import find_metadata_files, read_json


def shorten_path(text: str) -> str:
    """Its last component, or for a model file also the run directory's name."""
    path = PureWindowsPath(text)  # It accepts both separators.
    return f"{path.parent.name}/{path.name}" if path.suffix == ".pt" else path.name


def remove_local_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: remove_local_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [remove_local_paths(item, key) for item in value]
    if not isinstance(value, str) or key == "exp_name":
        return value
    if key == "runs_dir":
        return "runs"
    is_absolute = value.startswith(("/", "~/")) or PureWindowsPath(value).is_absolute()
    return shorten_path(value) if is_absolute or key in ("init_from", "resume", "evaluate") else value


def read_portable_metadata(directory: Path) -> dict[str, dict[str, Any]]:
    """The contents of a run's JSON files, by file name."""
    contents = {path.name: read_json(path) for path in find_metadata_files(directory)}
    portable = remove_local_paths(contents)
    env_kwargs = portable["config.json"]["args"].get("env_kwargs")
    if env_kwargs != contents["config.json"]["args"].get("env_kwargs"):
        warn(f"The copy of {directory.name} has --env-kwargs {env_kwargs}, without the directories of absolute paths.")
    return portable
