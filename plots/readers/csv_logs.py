"""Read the curves of a CSV log.

The layouts are Stable-Baselines3's monitor.csv and progress.csv, TensorBoard's and W&B's exports, the curves.csv of a
condensed run, and any table whose step and value columns the user names.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..errors import InputError
from ..tags import EPISODE_LENGTH_TAG, EPISODE_RETURN_TAG, MEAN_RETURN_TAG, UNNAMED_TAG, normalize_tag
from .csv_table import CsvTable

STEP_COLUMNS = ["global_step", "time/total_timesteps", "step", "_step"]  # W&B's own Step may only count rows.
TIME_COLUMNS = ["time/time_elapsed", "_runtime", "wall time", "time"]
MONITOR_COLUMNS = {"r", "l"}  # each episode's return and length
METADATA_COLUMN_PATTERN = r"wall time|time|.*__(min|max)|(.* - )?(_.*|global_step)"
MIN_UNIX_TIME = 1e9


class ColumnNames(NamedTuple):
    """--step-column and --value-column. An empty name is detected from the header."""

    step: str = ""
    value: str = ""


DETECTED_COLUMNS = ColumnNames()


class CsvLog(NamedTuple):
    name: str  # the run's, if the file gives it
    env: str
    curves: dict[str, pd.Series]
    elapsed_seconds: pd.Series | None


def parse_monitor_tables(tables: list[CsvTable]) -> list[CsvLog]:
    """One run from the monitor files of its workers, with their episodes in order of end time."""
    workers, start_times, env = [], [], ""
    for table in tables:
        # A spreadsheet doubles the quotes of this JSON comment, and may give it a decimal comma.
        env_match = re.search(r'env_id"+[:\s]+"+([^"]+)', table.preamble)
        start_match = re.search(r't_start"+[:\s]+(\d+([.,]\d+)?)', table.preamble, re.IGNORECASE)
        if env_match and env_match[1] != "None":
            env = env_match[1]
        if table.cells.empty:
            continue
        start_times.append(float(start_match[1].replace(",", ".")) if start_match else 0.0)
        episodes = pd.DataFrame({"length": table.parse_counts("l", table.cells.index)})
        episodes["return"] = table.parse_numbers("r")
        if "t" in table.names:
            episodes["end_time"] = start_times[-1] + table.parse_required_numbers("t")
        elif len(tables) > 1:
            table.reject("it has no column t, by which the workers' episodes are ordered")
        workers.append(episodes)
    if not workers:
        return []
    episodes = pd.concat(workers)
    if len(workers) > 1:
        episodes = episodes.sort_values("end_time", kind="stable")
    episodes = episodes.set_axis(episodes["length"].cumsum().to_numpy())
    returns = episodes["return"].dropna()
    curves = {
        EPISODE_RETURN_TAG: returns,
        MEAN_RETURN_TAG: returns.rolling(100, min_periods=1).mean(),
        EPISODE_LENGTH_TAG: episodes["length"],
    }
    elapsed_seconds = episodes["end_time"] - min(start_times) if "end_time" in episodes else None
    return [CsvLog("", env, curves, elapsed_seconds)] if len(returns) else []


def index_by_step(table: CsvTable, values: pd.Series, steps: pd.Series) -> pd.Series:
    steps = steps[values.index]
    curve = values.set_axis(steps.to_numpy())
    if steps.is_monotonic_increasing:
        return curve
    if steps.is_monotonic_decreasing:
        return curve.iloc[::-1]
    if not steps.is_unique:
        table.reject(f"its steps start again at line {(steps.diff() < 0).idxmax()}. Give each run a file of its own")
    return curve.sort_index()


def parse_elapsed_seconds(table: CsvTable, steps: pd.Series) -> pd.Series | None:
    column = next((name for name in TIME_COLUMNS if name in table.names), None)
    if column is None or (times := table.parse_numbers(column).reindex(steps.index).dropna()).empty:
        return None
    if times.min() > MIN_UNIX_TIME:
        times -= times.min()
    return times.set_axis(steps[times.index].to_numpy()).sort_index(kind="stable")


def parse_step_table(table: CsvTable, step_column: str, value_column: str) -> list[CsvLog]:
    if value_column:
        columns = {UNNAMED_TAG: table.parse_numbers(value_column)}
    else:
        columns = {
            name: table.parse_numbers(key)
            for key, name in table.names.items()
            if key not in [step_column, *STEP_COLUMNS] and not re.fullmatch(METADATA_COLUMN_PATTERN, key)
        }
    columns = {name: values for name, values in columns.items() if len(values)}
    steps = table.parse_counts(step_column, pd.DataFrame(columns).index)
    runs: dict[str, dict[str, pd.Series]] = defaultdict(dict)
    for name, values in columns.items():
        run_name, _, tag = name.rpartition(" - ")  # W&B has a column for each run and tag.
        tag = normalize_tag(tag)
        if tag == UNNAMED_TAG and (match := re.fullmatch(r"run-(.+)-tag-(.+)", table.path.stem)):
            run_name, tag = match[1], normalize_tag(match[2])
        runs[run_name][tag] = index_by_step(table, values, steps)
    elapsed_seconds = parse_elapsed_seconds(table, steps) if len(runs) == 1 else None
    return [CsvLog(name, "", curves, elapsed_seconds) for name, curves in runs.items()]


def read_monitor_logs(paths: list[Path]) -> list[CsvLog]:
    """Empty until an episode has ended."""
    header_help = "no line names the columns r and l"
    return parse_monitor_tables([CsvTable(path, MONITOR_COLUMNS.issubset, header_help) for path in paths])


def read_csv_log(path: Path, columns: ColumnNames = DETECTED_COLUMNS) -> list[CsvLog]:
    step_columns = [columns.step.strip().lower()] if columns.step else STEP_COLUMNS
    value_column = columns.value.strip().lower()

    def is_header(names: set[str]) -> bool:
        return not names.isdisjoint(step_columns) or (not any(columns) and names >= MONITOR_COLUMNS)

    header_help = (
        f"no line names a column of steps ({', '.join(step_columns)}). "
        "Name the columns with --step-column NAME --value-column NAME"
    )
    table = CsvTable(path, is_header, header_help)
    if table.cells.empty:
        table.reject("there are no rows under its header")
    if value_column and value_column not in table.names:
        raise InputError(
            f"--value-column {columns.value!r} is not in {path}: it has {', '.join(table.names.values())}."
        )
    step_column = next((name for name in step_columns if name in table.names), None)
    logs = parse_step_table(table, step_column, value_column) if step_column else parse_monitor_tables([table])
    if not logs:
        table.reject("it has steps, but no column of values")
    return logs
