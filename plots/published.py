"""Find the published runs that are most similar to a user's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from . import project
from .flags import affects_training, format_flags
from .groups import RunGroup, group_runs
from .labels import disambiguate_labels
from .output import warn
from .readers.discovery import find_run_directories, identify_runs, read_directory
from .readers.native import read_config


def diff_flags(published: RunGroup, local: RunGroup) -> dict[str, Any]:
    """The published group's flags that affect training and differ from the local group's."""
    comparable = {*published.changed_flags, *(local.flags if local.runs[0].config else [])}
    return {
        name: value
        for name, value in published.runs[0].experiment_flags.items()
        if name in comparable and affects_training(name) and str(value) != str(local.flags.get(name))
    }


def find_nearest_groups(published: list[RunGroup], local: RunGroup) -> list[RunGroup]:
    """The nearest in flags among the groups with the same name, or else with the same algorithm."""
    same_env = [group for group in published if group.env == local.env]
    candidates = [group for group in same_env if group.name == local.name]
    candidates = candidates or [group for group in same_env if group.algorithm == local.algorithm]
    if not candidates:
        return []
    min_distance = min(len(diff_flags(group, local)) for group in candidates)
    nearest = [group for group in candidates if len(diff_flags(group, local)) == min_distance]
    covered_steps = 1.05 * max(group.steps for group in nearest)
    if local.steps <= covered_steps:
        return nearest
    # A longer run of the same configuration has a name of its own.
    longer = [group for group in same_env if group.steps > covered_steps and group.algorithm == nearest[0].algorithm]
    return [group for group in longer if not diff_flags(group, nearest[0])] or nearest


def read_published_groups(envs: Collection[str]) -> list[RunGroup]:
    directories = find_run_directories(project.PUBLISHED_DIRECTORY)
    runs = [run for path in directories if read_config(path).get("env_id") in envs for run in read_directory(path)]
    return disambiguate_labels(group_runs(identify_runs(runs)))


def add_published_groups(groups: list[RunGroup]) -> list[RunGroup]:
    envs = {group.env for group in groups}
    published = read_published_groups(envs)
    selected: dict[int, RunGroup] = {}
    differences: dict[int, dict[str, Any]] = defaultdict(dict)
    for local in groups:
        for group in find_nearest_groups(published, local):
            selected[id(group)] = group
            differences[id(group)] |= diff_flags(group, local)
    if not selected:
        warn(f"Nothing is published for these runs on {', '.join(sorted(envs))}.")
    return groups + [
        replace(group, title=f"published: {group.label}", detail=format_flags(differences[key]), is_published=True)
        for key, group in selected.items()
    ]
