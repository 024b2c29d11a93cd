"""The caption and the table under a figure, computed from the runs. Scores go in the table, apart from flags."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ..flags import format_flags
from ..groups import RunGroup, partition_by_length, truncate_runs
from ..scores import GOALS, find_solve_point, get_final_scores
from ..statistics import Estimate, compute_confidence_interval, format_number, format_seed_values, is_tie
from ..tags import EPISODE_RETURN_TAG, EVAL_RETURN_TAG, Q_BIAS_TAG

METRIC_NAMES = {EPISODE_RETURN_TAG: "Training return", EVAL_RETURN_TAG: "Evaluation return", Q_BIAS_TAG: "Q bias"}
Columns = dict[str, Callable[[RunGroup], list[str]]]  # by heading, a function from a group to the lines of its cell


class CaptionedFigure(NamedTuple):
    name: str
    figure: Figure
    caption: str
    flags_note: str  # follows the caption, even one that the user has replaced
    table: dict[str, list[list[str]]]  # by heading, the lines of each group's cell


def format_score_cell(scores: list[float]) -> list[str]:
    estimate = str(compute_confidence_interval(scores))
    return [estimate, format_seed_values(scores)] if len(scores) > 1 else [estimate]


def get_scores_at(group: RunGroup, tag: str, groups: list[RunGroup], steps: int) -> list[float]:
    """The scores at one of the lengths of `groups`: final for that length, truncated if longer, none if shorter."""
    if group.steps < steps:
        return []
    max_final_steps = max(other.steps for other in partition_by_length(groups)[steps])
    if group.steps > max_final_steps:
        (group,) = truncate_runs([group], steps)
    return get_final_scores(group, tag)


def build_score_columns(groups: list[RunGroup], tag: str) -> Columns:
    """A column for each run length, so that the scores in a column are comparable."""

    def format_cell(steps: int, group: RunGroup) -> list[str]:
        return format_score_cell(get_scores_at(group, tag, groups, steps))

    lengths = partition_by_length(groups)
    return {f"{METRIC_NAMES[tag]} at step {steps:,}": partial(format_cell, steps) for steps in lengths}


def build_solve_columns(env: str) -> Columns:
    def format_cell(group: RunGroup) -> list[str]:
        points = [find_solve_point(run) for run in group.runs]
        steps = "; ".join(f"{point.steps:,}" if point else "never" for point in points)
        return [f"{sum(map(bool, points))} of {len(points)} seeds", steps] if len(points) > 1 else [steps]

    return {f"Steps to reach {GOALS[env][1]}": format_cell} if env in GOALS else {}


def describe_significance(difference: Estimate) -> str:
    if not difference.has_interval:
        return "with too few seeds for a confidence interval"
    return f"which is {'not ' if difference.low <= 0 <= difference.high else ''}statistically significant"


def describe_difference(groups: list[RunGroup], tag: str) -> str:
    """A clause that compares the second of two groups with the first, at the length of the shorter."""
    if len(groups) != 2:
        return ""
    steps = min(group.steps for group in groups)
    baseline_scores, scores = (get_scores_at(group, tag, groups, steps) for group in groups)
    if not scores or not baseline_scores:
        return ""
    use_algorithms = len({group.algorithm for group in groups} - {""}) == 2
    baseline_name, name = (group.algorithm if use_algorithms else group.name for group in groups)
    metric = f"{METRIC_NAMES[tag].lower()} at step {steps:,}"
    if is_tie(float(np.mean(scores)), float(np.mean(baseline_scores))):
        return f"in {metric}, {name} and {baseline_name} tie"
    difference = compute_confidence_interval(scores, baseline_scores)
    return f"in {metric}, {name} minus {baseline_name} is {difference}, {describe_significance(difference)}"


def describe_spread(groups: list[RunGroup], tag: str) -> str:
    """A clause that compares the spread between the groups' means with the spread between seeds."""
    steps = min(group.steps for group in groups)
    scores = {group.label: values for group in groups if (values := get_scores_at(group, tag, groups, steps))}
    if len(scores) < 2:
        return ""
    means = {label: float(np.mean(values)) for label, values in scores.items()}
    highest = [label for label, mean in means.items() if is_tie(mean, max(means.values()))]
    clause = f"at step {steps:,}, "
    if len(highest) == len(means):
        return f"{clause}all configurations tie, with a mean of {format_number(means[highest[0]])}"
    clause += f"{' and '.join(highest)} {'tie for' if len(highest) > 1 else 'has'} the highest mean"
    clause += f"; the means span {format_number(np.ptp(list(means.values())))}"
    if any(len(values) > 1 for values in scores.values()):
        clause += f", and the seeds of one configuration at most {format_number(max(map(np.ptp, scores.values())))}"
    return clause


def format_unlabelled_flags(group: RunGroup, shared_flags: dict[str, Any]) -> str:
    """The group's own non-default flags, without those that its label shows."""
    flags = (format_flags({name: value}) for name, value in group.changed_flags.items() if name not in shared_flags)
    return " ".join(flag for flag in flags if f"{flag} " not in f"{group.label} ")


def build_captioned_figure(
    name: str, figure: Figure, groups: list[RunGroup], columns: Columns, *clauses: str
) -> CaptionedFigure:
    """Each non-empty clause becomes a sentence of the caption."""
    shared_flags = {
        flag: value
        for flag, value in groups[0].changed_flags.items()
        if all(group.changed_flags.get(flag) == value for group in groups)
    }
    first_column = [list(filter(None, [group.label, format_unlabelled_flags(group, shared_flags)])) for group in groups]
    table = {"Configuration": first_column}
    table |= {heading: list(map(format_cell, groups)) for heading, format_cell in columns.items()}
    flags_note = "Flags not named here have their default values."
    if shared_flags:
        flags_note = f"Every run has {format_flags(shared_flags)}. {flags_note}"
    caption = " ".join(f"{clause[0].upper()}{clause[1:]}." for clause in clauses if clause)
    return CaptionedFigure(name, figure, caption, flags_note, table)
