"""One training run in memory. A native run was written by this project's scripts, an external one by other code."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from .flags import RUNTIME_FLAGS


@dataclass
class Run:
    path: Path  # its directory, or an external CSV file
    name: str
    curves: dict[str, pd.Series]  # values by step, for each tag; a step can occur more than once
    log_files: list[Path]
    env: str = ""
    seed: str = ""
    group_key: str = ""  # equal, like the name, for runs that differ only in seed
    algorithm: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    elapsed_seconds: pd.Series | None = None  # wall-clock time by step
    config: dict[str, Any] = field(default_factory=dict)  # empty for an external run
    result: dict[str, Any] = field(default_factory=dict)  # empty until a native run has finished
    tag_aliases: dict[str, str] = field(default_factory=dict)  # the log's own tag for each native tag that it lacks
    naming_root: Path | None = None  # an external run's name and environment come from its path below this directory
    reached_step_limit: bool = False  # set by truncate_runs

    @property
    def is_complete(self) -> bool:
        """Whether its final scores count. An external run does not record its end, so it always counts."""
        return bool(self.result) or not self.config or self.reached_step_limit

    @property
    def steps(self) -> int:
        return max((int(curve.index[-1]) for curve in self.curves.values()), default=0)

    @property
    def start_time(self) -> int:
        match = re.search(r"__(\d+)(-\d+)?$", self.path.name)  # condense appends -2 to a duplicate directory name.
        return int(match[1]) if match else 0

    @property
    def code_versions(self) -> list[dict[str, Any]]:
        return get_code_versions(self.config) if self.config else []

    @property
    def experiment_flags(self) -> dict[str, Any]:
        """The flags that define its configuration, whether or not each has its default value."""
        ignored = {"seed", "exp_name"} | (RUNTIME_FLAGS | {"env_id"} if self.config else set())
        return {name: value for name, value in self.flags.items() if name not in ignored}


def get_code_versions(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The `hash` and `from_step` of each version of the code that trained a run. Format 1 hashes only the script."""
    return config.get("code", [{"hash": config["script_hash"], "from_step": 0}])
