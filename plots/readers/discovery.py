"""Find the runs under a path, and choose the reader for each."""

import re
from fnmatch import fnmatch
from pathlib import Path

from ..errors import InputError
from ..runs import Run
from ..tags import EPISODE_RETURN_TAG, MEAN_RETURN_TAG
from .csv_logs import DETECTED_COLUMNS, ColumnNames, CsvLog, read_csv_log, read_monitor_logs
from .events import EVENT_FILE_GLOB, find_event_files, is_event_file, read_events
from .external import build_external_run, identify_external_runs
from .native import CONDENSED_CURVES_FILE, METADATA_GLOBS, build_native_run, read_config, restore_constant_suffixes

MONITOR_GLOB = "*monitor.csv"
WORKER_FILE_PATTERN = r"\d+\.monitor\.csv"
PROGRESS_FILE = "progress.csv"
# Every run of a program has a file of the same name, so the directory names the run.
GENERIC_STEM_PATTERN = r"(\d+\.)?monitor|progress|curves|logs?|metrics|(test|train|eval)_rew(ard)?"


def build_csv_runs(paths: list[Path], logs: list[CsvLog]) -> list[Run]:
    stem = paths[0].stem
    default_name = "" if re.fullmatch(GENERIC_STEM_PATTERN, stem, re.IGNORECASE) else stem.removesuffix(".monitor")
    runs = []
    for log in logs:
        run = build_external_run(paths[0], log.name or default_name, log.curves, paths)
        run.env = log.env
        run.elapsed_seconds = log.elapsed_seconds
        runs.append(run)
    return runs


def read_worker_files(directory: Path) -> list[Run]:
    paths = [path for path in sorted(directory.glob(MONITOR_GLOB)) if re.fullmatch(WORKER_FILE_PATTERN, path.name)]
    return build_csv_runs(paths, read_monitor_logs(paths)) if paths else []


def read_file(path: Path, columns: ColumnNames = DETECTED_COLUMNS) -> list[Run]:
    if path.name.lower() == CONDENSED_CURVES_FILE and (config := read_config(path.parent)):
        return [build_native_run(path.parent, config, read_csv_log(path)[0].curves, [path])]
    if re.fullmatch(WORKER_FILE_PATTERN, path.name):  # One worker's episodes alone would give wrong step counts.
        return read_worker_files(path.parent)
    is_monitor_file = fnmatch(path.name, MONITOR_GLOB)
    return build_csv_runs([path], read_csv_log(path, DETECTED_COLUMNS if is_monitor_file else columns))


def read_event_directory(directory: Path, event_files: list[Path]) -> Run:
    log = read_events(directory)
    if config := read_config(directory):
        return build_native_run(directory, config, log.curves, event_files)
    run = build_external_run(directory, "", log.curves, event_files)
    run.flags = log.flags
    # A program may count another tag in other units, such as updates.
    timed_tags = [EPISODE_RETURN_TAG, MEAN_RETURN_TAG, *run.tag_aliases.values(), *log.curves]
    run.elapsed_seconds = next((log.elapsed_seconds[tag] for tag in timed_tags if tag in log.curves), None)
    return run


def read_directory(directory: Path) -> list[Run]:
    if event_files := find_event_files(directory):
        return [read_event_directory(directory, event_files)]
    if (directory / CONDENSED_CURVES_FILE).is_file():
        return read_file(directory / CONDENSED_CURVES_FILE)
    runs = read_worker_files(directory)
    for path in sorted(filter(Path.is_file, directory.glob(MONITOR_GLOB))):
        if not re.fullmatch(WORKER_FILE_PATTERN, path.name):
            runs += build_csv_runs([path], read_monitor_logs([path]))
    if not runs and (directory / PROGRESS_FILE).is_file():
        return read_file(directory / PROGRESS_FILE)
    return runs


def find_run_directories(root: Path) -> list[Path]:
    root = root.expanduser().resolve()
    logs = [path for pattern in (MONITOR_GLOB, PROGRESS_FILE) for path in root.rglob(pattern)]
    logs += [path for path in root.rglob(CONDENSED_CURVES_FILE) if path.with_name("config.json").exists()]
    directories = {path.parent for path in logs if path.is_file()}
    return sorted(directories | {path.parent for path in root.rglob(EVENT_FILE_GLOB) if is_event_file(path)})


def read_path(root: Path, columns: ColumnNames) -> list[Run]:
    root = root.expanduser()
    if not root.exists():
        raise InputError(f"there is no {root}. Name a run directory, a directory of runs, or a CSV log.")
    is_run_file = any(fnmatch(root.name, pattern) for pattern in (*METADATA_GLOBS, "*.pt", "script.py"))
    if root.is_file() and not is_run_file and not is_event_file(root):
        runs = read_file(root.resolve(), columns)
    else:
        root = root.parent if root.is_file() else root
        runs = [run for directory in find_run_directories(root) for run in read_directory(directory)]
    if not runs:
        contents = ", ".join(sorted(path.name for path in root.glob("*"))[:20]) or "nothing"
        raise InputError(f"there are no runs under {root}. It holds: {contents}. To read a CSV log, name the file.")
    return runs


def identify_runs(runs: list[Run]) -> list[Run]:
    """Whether a number in a name is a seed depends on the other runs, so this follows the reading of all of them."""
    restore_constant_suffixes([run for run in runs if run.config])
    identify_external_runs([run for run in runs if not run.config], {run.env for run in runs})
    return runs


def read_runs(roots: list[Path], columns: ColumnNames = DETECTED_COLUMNS) -> list[list[Run]]:
    """The runs under each root. A run under two roots is the same object in both lists."""
    if any(columns) and not any(root.expanduser().is_file() for root in roots):
        raise InputError("--step-column and --value-column apply to CSV files. Name the files, as in logs/*/test.csv.")
    unique_runs: dict[tuple[Path, str], Run] = {}
    runs_by_root = [
        [unique_runs.setdefault((run.path, run.name), run) for run in read_path(root, columns)] for root in roots
    ]
    identify_runs(list(unique_runs.values()))
    return runs_by_root
