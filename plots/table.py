"""Final scores with intervals, and how soon each configuration solved its task."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .errors import InputError
from .groups import RunGroup, have_similar_length, require_finished_runs, require_tag
from .labels import disambiguate_labels
from .latex import format_latex_table
from .output import format_markdown_table, warn, write_atomically, write_csv
from .scores import GOALS, SolvePoint, describe_score, find_goal, find_solve_point, get_final_scores, select_score_tag
from .statistics import Estimate, compute_confidence_interval, format_seed_values
from .tags import EPISODE_RETURN_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG

DEFAULT_SCORE_TAGS = {"train": EPISODE_RETURN_TAG, "eval": EVAL_RETURN_TAG}
INTERVAL_NOTE = (
    "Beside each mean are its seeds. In brackets: a 95% interval over seeds, Student's or, for a difference, Welch's."
)


def to_columns(name: str, estimate: Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def compute_solve_columns(group: RunGroup, goal: float | None) -> dict[str, float]:
    if not any(find_goal(run, goal) for run in group.runs):
        return {"solved": np.nan}
    points = [find_solve_point(run, goal) for run in group.runs]
    # A seed that never solved counts as the slowest, so that failures cannot improve the median.
    medians = np.median([point or (np.inf,) * 3 for point in points], axis=0)
    columns = {f"{name}_to_solve": median for name, median in zip(SolvePoint._fields, medians, strict=True)}
    return {"solved": sum(map(bool, points))} | {name: value for name, value in columns.items() if np.isfinite(value)}


def find_baselines(groups: list[RunGroup], name: str | None) -> dict[str, RunGroup]:
    """The baseline of each environment."""
    matches = [group for group in groups if name in (group.name, group.label)]
    by_env = {group.env: group for group in matches}
    if name is not None and (not matches or len(by_env) < len(matches)):
        labels = "\n  ".join(dict.fromkeys(group.label for group in groups))
        raise InputError(f"--baseline {name!r} must name one of these:\n  {labels}")
    envs = {group.env for group in groups}
    if matches and len(envs - {""}) == 1:  # A log with no environment is compared with the only one that is named.
        return dict.fromkeys(envs, matches[0]) | by_env
    return by_env


def list_run_names(group: RunGroup) -> list[str]:
    """Each run's path below the directory that they share."""
    shared_directory = os.path.commonpath([run.path.parent for run in group.runs])
    names = [run.path.relative_to(shared_directory).as_posix() for run in group.runs]
    if len(set(names)) < len(names):  # A W&B export holds several runs.
        return [f"{name} (seed {run.seed})" for name, run in zip(names, group.runs, strict=True)]
    return names


def compute_score_table(
    groups: list[RunGroup], score_tags: dict[str, str], baseline_name: str | None, goal: float | None
) -> pd.DataFrame:
    baselines = find_baselines(groups, baseline_name)
    rows = []
    for group in groups:
        row: dict[str, Any] = {"env": group.env, "name": group.label, "n": len(group.runs), "steps": group.steps}
        alias = group.runs[0].tag_aliases.get(MEAN_RETURN_TAG, EPISODE_RETURN_TAG)
        if "train" in score_tags and alias != EPISODE_RETURN_TAG:
            warn(f"For {group.label}, train is the last value in its log ({alias}).")
        baseline = None if baselines.get(group.env) is group else baselines.get(group.env)
        if baseline and not have_similar_length(group.steps, baseline.steps):
            warn(
                f"Unequal lengths: {group.label} ran for {group.steps:,} steps, and {baseline.label} for "
                f"{baseline.steps:,}. Compare them with --until {min(group.steps, baseline.steps)}."
            )
        for name, tag in score_tags.items():
            scores = get_final_scores(group, tag)
            row |= to_columns(name, compute_confidence_interval(scores))
            row[f"{name}_seeds"] = scores
            if baselines:
                baseline_scores = get_final_scores(baseline, tag) if baseline else []
                row |= to_columns(f"{name}_diff", compute_confidence_interval(scores, baseline_scores))
        if goal is not None or group.env in GOALS:
            row |= compute_solve_columns(group, goal)
        rows.append(row)
    return pd.DataFrame(rows).assign(runs=[list_run_names(group) for group in groups])


def format_score_table(table: pd.DataFrame) -> pd.DataFrame:
    formatted = table[["env", "name", "n", "steps"]].copy()
    for name in table.columns:
        if f"{name}_low" in table:
            formatted[name] = [str(Estimate(*row)) for row in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()]
        elif name.endswith("_seeds"):
            formatted[name] = [format_seed_values(scores) or "-" for scores in table[name]]
        elif "solve" in name:
            formatted[name] = ["-" if np.isnan(value) else f"{value:.0f}" for value in table[name]]
    formatted["runs"] = table["runs"].map(", ".join)
    return formatted


def write_table(
    groups: list[RunGroup], tag: str | None, baseline_name: str | None, goal: float | None, paths: list[Path]
) -> None:
    groups = require_finished_runs(groups)
    groups = disambiguate_labels(require_tag(groups, tag) if tag else groups)
    score_tags = {"value": tag} if tag else DEFAULT_SCORE_TAGS
    table = compute_score_table(groups, score_tags, baseline_name, goal)
    formatted = format_score_table(table)
    for path in paths:  # Before printing, since a reader such as `head` may close stdout.
        if path.suffix.lower() == ".csv":
            write_csv(table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell), path)
        elif path.suffix.lower() == ".tex":
            write_atomically(path, format_latex_table(groups, tag or select_score_tag(groups)).encode())
        else:
            write_atomically(path, format_markdown_table(formatted).encode())
    print(formatted.drop(columns="runs").to_string(index=False))
    print(" ".join(f"{name}: {describe_score(score_tag)}." for name, score_tag in score_tags.items()))
    print(INTERVAL_NOTE)
    for row in formatted[formatted.n > 1].to_dict("records"):
        print(f"Pooled as {' on '.join(filter(None, [row['name'], row['env']]))}: {row['runs']}")
