"""Small copies of runs, which every other command reads like the originals. Results are published in this form."""

import io
import json
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from .errors import InputError
from .output import warn, write_atomically, write_csv
from .portable import read_portable_metadata
from .readers.discovery import find_run_directories
from .readers.native import (
    CONDENSED_CODE_FILE,
    CONDENSED_CURVES_FILE,
    find_metadata_files,
    read_config,
    read_json,
    read_source_files,
)
from .runs import Run
from .tags import EPISODE_RETURN_TAG

MAX_POINT_COUNT = 100


def format_condensed_curves(run: Run) -> str:
    """Every episode return and evaluation is kept, since scores come from them. Other curves are subsampled."""
    columns = {}
    for tag, curve in run.curves.items():
        if tag != EPISODE_RETURN_TAG and not tag.startswith("eval/"):
            curve = curve.iloc[np.unique(np.linspace(0, len(curve) - 1, MAX_POINT_COUNT).astype(int))]
        occurrence = curve.groupby(level=0).cumcount()  # Episodes that end at the same step get a row each.
        columns[tag] = curve.set_axis(pd.MultiIndex.from_arrays([curve.index, occurrence]))
    return pd.DataFrame(columns).sort_index().droplevel(1).to_csv(index_label="step", float_format="%.6g")


def compress_files(files: dict[str, bytes]) -> bytes:
    """With a fixed timestamp, so that git stores the code that many runs share only once."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def condense_run(run: Run, directory: Path) -> None:
    metadata = read_portable_metadata(run.path)
    write_atomically(directory / CONDENSED_CURVES_FILE, format_condensed_curves(run).encode())
    if source_files := read_source_files(run.path):
        write_atomically(directory / CONDENSED_CODE_FILE, compress_files(source_files))
    for path in find_metadata_files(directory):
        if path.name not in metadata:  # such as the result of a run that is now being extended
            path.unlink()
    for name, content in metadata.items():
        if "returns" in content:
            content["returns"] = [round(value, 2) for value in content["returns"]]
        write_atomically(directory / name, f"{json.dumps(content)}\n".encode())


def select_destination(run: Run, output_directory: Path, used_directories: set[Path]) -> Path:
    """The run's previous copy, or else a new directory. Another run's copy is never overwritten."""
    for copy_number in count(1):
        directory = output_directory / (run.path.name if copy_number == 1 else f"{run.path.name}-{copy_number}")
        is_previous_copy = read_config(directory).get("run_id") == run.config["run_id"]
        if directory not in used_directories and (is_previous_copy or not (directory / "config.json").exists()):
            break
    if directory.resolve() == run.path:
        raise InputError(f"{output_directory} holds the runs themselves. Give --out another directory.")
    used_directories.add(directory)
    return directory


def write_summary(output_directory: Path) -> int:
    rows = []
    for directory in find_run_directories(output_directory):
        if (config := read_config(directory)) and (result := read_json(directory / "result.json")):
            row = {"exp_name": config["args"]["exp_name"], "env_id": config["env_id"], "seed": config["args"]["seed"]}
            rows.append(row | result | {"precision": config["precision"]})
    summary = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["exp_name", "env_id", "seed"])
    write_csv(summary.round(3), output_directory / "summary.csv")
    return len(rows)


def write_condensed(runs: list[Run], output_directory: Path, include_unfinished: bool) -> None:
    native_runs = list({run.path: run for run in runs if run.config}.values())
    runs = [run for run in native_runs if run.curves and (run.result or include_unfinished)]
    if not native_runs:
        raise InputError("none of these runs has a config.json. Name a directory that the training scripts wrote.")
    if not runs:
        raise InputError("none of these runs has finished. Let one finish first, or add --unfinished.")
    if len(runs) < len(native_runs):
        warn(f"Excluded {len(native_runs) - len(runs)} unfinished runs. --unfinished keeps their curves.")
    used_directories: set[Path] = set()
    destinations = [select_destination(run, output_directory, used_directories) for run in runs]
    for run, directory in zip(runs, destinations, strict=True):
        condense_run(run, directory)
    row_count = write_summary(output_directory)
    print(f"Wrote {len(runs)} runs to {output_directory}; its summary.csv lists {row_count}.")
