"""Group the seeds of each configuration, and filter the groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .errors import InputError
from .flags import is_smoke_run
from .output import warn
from .runs import Run
from .tags import UNNAMED_TAG


@dataclass
class RunGroup:
    """The runs of one configuration, which differ only in seed."""

    name: str
    title: str  # the name, or its replacement by --label or by a figure
    runs: list[Run]
    detail: str = ""  # distinguishes it from other groups with that title
    is_published: bool = False

    @property
    def label(self) -> str:
        edit_steps = " and ".join(f"{version['from_step']:,}" for version in self.runs[0].code_versions[1:])
        details = ", ".join(filter(None, [self.detail, edit_steps and f"code edited at step {edit_steps}"]))
        return f"{self.title} [{details}]" if details else self.title

    @property
    def env(self) -> str:
        return self.runs[0].env

    @property
    def algorithm(self) -> str:
        return self.runs[0].algorithm

    @property
    def flags(self) -> dict[str, Any]:
        return self.runs[0].flags

    @property
    def changed_flags(self) -> dict[str, Any]:
        """The flags that differ from their script's defaults."""
        return self.runs[0].config.get("changed", {})

    @property
    def steps(self) -> int:
        """The step count that every seed reached."""
        return min(run.steps for run in self.runs)


def get_runs(groups: Iterable[RunGroup]) -> list[Run]:
    return [run for group in groups for run in group.runs]


def group_runs(runs: Iterable[Run]) -> list[RunGroup]:
    """A seed that was run twice counts once: the finished run, or else the longest, or else the newest."""
    runs_by_key: dict[tuple[str, str, str], dict[str, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (bool(run.result), run.steps, run.start_time)):
        by_seed = runs_by_key[run.env, run.name, run.group_key]
        if run.seed in by_seed and by_seed[run.seed].path != run.path:
            warn(f"Excluded {by_seed[run.seed].path}: {run.path} has the same configuration and seed.")
        by_seed[run.seed] = run
    groups = [
        RunGroup(name, name, sorted(by_seed.values(), key=lambda run: (len(run.seed), run.seed)))
        for (_, name, _), by_seed in runs_by_key.items()
    ]
    return sorted(groups, key=lambda group: (group.env, group.name, group.runs[0].start_time))


def filter_runs(groups: list[RunGroup], predicate: Callable[[Run], bool]) -> list[RunGroup]:
    filtered = [replace(group, runs=list(filter(predicate, group.runs))) for group in groups]
    return [group for group in filtered if group.runs]


def filter_finished_runs(groups: list[RunGroup]) -> list[RunGroup]:
    return filter_runs(groups, lambda run: run.is_complete)


def require_finished_runs(groups: list[RunGroup]) -> list[RunGroup]:
    if unfinished := [run.path.name for run in get_runs(groups) if not run.is_complete]:
        warn(f"Excluded as unfinished: {', '.join(unfinished)}")
    if not (finished := filter_finished_runs(groups)):
        raise InputError("no run has finished yet. Give --until a step that they have passed, or draw `curves`.")
    return finished


def require_tag(groups: list[RunGroup], tag: str) -> list[RunGroup]:
    """The runs that have `tag`. An unnamed curve counts as any tag, since only the user knows what it holds."""
    runs = get_runs(groups)
    for run in runs:
        if UNNAMED_TAG in run.curves and tag not in run.curves:
            run.curves[tag] = run.curves[UNNAMED_TAG]
            run.tag_aliases[tag] = UNNAMED_TAG
    if not any(tag in run.curves for run in runs):
        tags = "\n  ".join(sorted({name for run in runs for name in run.curves})) or "none yet"
        raise InputError(f"no run has the tag {tag}. Give --tag one of these:\n  {tags}")
    if excluded := [run.path.name for run in runs if tag not in run.curves]:
        warn(f"Excluded, as they lack {tag}: {', '.join(excluded)}")
    return filter_runs(groups, lambda run: tag in run.curves)


def exclude_smoke_runs(groups: list[RunGroup]) -> list[RunGroup]:
    """Smoke runs are kept only if there are no others, as after `sweep.sh all --smoke`."""
    remaining = filter_runs(groups, lambda run: not (run.config and is_smoke_run(run.flags)))
    if remaining and (smoke_count := len(get_runs(groups)) - len(get_runs(remaining))):
        warn(f"Excluded {smoke_count} smoke runs, which end at most 100 steps after --learning-starts.")
    return remaining or groups


def truncate_run(run: Run, step_limit: int) -> Run:
    # With several environments, the evaluation for step_limit is logged at the first step count that reaches it.
    env_count = run.flags.get("num_envs", 1) if run.config else 1
    last_step = math.ceil(step_limit / env_count) * env_count
    curves = {tag: curve[curve.index <= last_step] for tag, curve in run.curves.items() if curve.index[0] <= last_step}
    return replace(run, curves=curves, reached_step_limit=run.steps >= step_limit)


def truncate_runs(groups: list[RunGroup], step_limit: int | None) -> list[RunGroup]:
    """The runs as they were at that step, so that runs of unequal length can be compared."""
    if step_limit is None:
        return groups
    return [replace(group, runs=[truncate_run(run, step_limit) for run in group.runs]) for group in groups]


def have_similar_length(first_steps: int, second_steps: int) -> bool:
    """Logs end with their last episode or vector step, so a difference of 5% is tolerated."""
    return math.isclose(first_steps, second_steps, rel_tol=0.05)


def partition_by_length(groups: list[RunGroup]) -> dict[int, list[RunGroup]]:
    """The groups of each distinct length, in increasing order. The key is the shortest of those similar lengths."""
    partitions: dict[int, list[RunGroup]] = {}
    for group in sorted(groups, key=lambda group: group.steps):
        steps = next((steps for steps in partitions if have_similar_length(steps, group.steps)), group.steps)
        partitions.setdefault(steps, []).append(group)
    return partitions
