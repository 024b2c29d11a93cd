"""Look up existing runs by their flags, reading each config.json once however many jobs there are."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any


def to_hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, to_hashable(item)) for key, item in value.items())
    return tuple(map(to_hashable, value)) if isinstance(value, list) else value


def try_read_config(directory: Path) -> dict[str, Any]:
    """Empty if it is missing, corrupt or foreign, none of which may stop a sweep."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((directory / "config.json").read_bytes())
        if config["script_hash"] and config["args"]["exp_name"]:
            return config
    return {}


class RunIndex:
    def __init__(self) -> None:
        # By runs directory and flag names, since each script has flags of its own.
        self.tables: dict[tuple[Path, tuple[str, ...]], dict[Hashable, list[Path]]] = {}
        self.indexed_names: dict[tuple[Path, tuple[str, ...]], set[str]] = defaultdict(set)

    def add_new_runs(self, root: Path, flag_names: tuple[str, ...]) -> None:
        table = self.tables.setdefault((root, flag_names), defaultdict(list))
        indexed_names = self.indexed_names[root, flag_names]
        for directory in sorted(root.glob("[!.]*")):
            if directory.name not in indexed_names and (config := try_read_config(directory)):
                indexed_names.add(directory.name)
                table[to_hashable([config["args"].get(name) for name in flag_names])].append(directory)

    def refresh(self) -> None:
        for root, flag_names in self.tables:
            self.add_new_runs(root, flag_names)

    def find_runs(self, root: Path, flags: dict[str, Any]) -> list[Path]:
        """The run directories in `root` that had these flag values when they were indexed."""
        flag_names = tuple(flags)
        if (root, flag_names) not in self.tables:
            self.add_new_runs(root, flag_names)
        return self.tables[root, flag_names].get(to_hashable(list(flags.values())), [])
