"""Select the best configuration of Q4 or Q6, for the sweep that follows it."""

from functools import cache
from pathlib import Path

from plots import project
from plots.flags import Q4_FLAGS, Q6_FLAGS, is_smoke_run, to_argv
from plots.groups import filter_finished_runs, group_runs
from plots.output import warn
from plots.readers.discovery import find_run_directories, identify_runs, read_directory
from plots.scores import describe_best_groups, select_best_groups


@cache
def select_best_configuration(prefix: str, default_suffix: str, runs_dir: Path, smoke: bool) -> tuple[str, list[str]]:
    """The best group's name without `prefix`, and its tuned flags. Smoke runs compete only if `smoke` is true."""
    for root, location in (runs_dir, f"in {runs_dir}"), (project.PUBLISHED_DIRECTORY, "that are published"):
        directories = [directory for directory in find_run_directories(root) if f"__{prefix}" in directory.name]
        runs = [run for directory in directories for run in read_directory(directory) if run.config]
        runs = identify_runs([run for run in runs if smoke or not is_smoke_run(run.flags)])
        if groups := filter_finished_runs(group_runs(runs)):
            best, reason = select_best_groups(groups)
            ranking = describe_best_groups([group.name for group in best], reason)
            warn(f"Of the {prefix}* runs {location}, {ranking}. Using {best[0].name}.")
            flags = {name: value for name, value in best[0].changed_flags.items() if name in Q4_FLAGS | Q6_FLAGS}
            return best[0].name.removeprefix(prefix), to_argv(flags)
    warn(
        f"No {prefix}* runs have finished in {runs_dir}, and none are published. Using the defaults, {default_suffix}."
    )
    return default_suffix, []
