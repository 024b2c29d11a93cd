"""The metrics by which runs are compared."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from .groups import RunGroup, partition_by_length
from .runs import Run
from .statistics import format_number, is_tie
from .tags import EPISODE_RETURN_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG

# Where exploration keeps training returns below the goal indefinitely, the greedy evaluation must reach it.
GOALS = {
    "LunarLander-v3": (EPISODE_RETURN_TAG, 200),
    "CartPole-v1": (EVAL_RETURN_TAG, 475),
    "FrozenLake-v1": (EVAL_RETURN_TAG, 0.7),
    "GridWorld-v0": (EVAL_RETURN_TAG, 12.6),
    "InvertedPendulum-v5": (EVAL_RETURN_TAG, 1000),
}
GOAL_TOLERANCE = 1e-5  # Logs hold float32.


class SolvePoint(NamedTuple):
    steps: int
    episodes: float  # NaN, like the seconds, if the log does not record it
    seconds: float


def find_goal(run: Run, goal: float | None) -> tuple[str, float] | None:
    """The tag that must reach the goal, and the goal. None if there is no goal, or the log has no such tag."""
    tags = [EPISODE_RETURN_TAG, MEAN_RETURN_TAG]
    if goal is None:
        if run.env not in GOALS:
            return None
        tag, goal = GOALS[run.env]
        tags = tags if tag == EPISODE_RETURN_TAG else [tag]
    elif not run.config:
        tags.append(EVAL_RETURN_TAG)
    return next(((tag, goal) for tag in tags if tag in run.curves), None)


def compute_goal_margin(run: Run, tag: str, goal: float) -> pd.Series:
    curve = run.curves[tag].rolling(100).mean() if tag == EPISODE_RETURN_TAG else run.curves[tag]
    return curve - goal + GOAL_TOLERANCE


def find_solve_point(run: Run, goal: float | None = None) -> SolvePoint | None:
    """When a full 100-episode mean, an evaluation, or an external log's own mean first reached the goal."""
    if not (target := find_goal(run, goal)):
        return None
    margin = compute_goal_margin(run, *target)
    if not (margin >= 0).any():
        return None
    index = int((margin >= 0).argmax())
    step = int(margin.index[index])
    episodes = seconds = np.nan
    if target[0] == EPISODE_RETURN_TAG:
        episodes = index + 1
    elif EPISODE_RETURN_TAG in run.curves:
        episodes = int((run.curves[EPISODE_RETURN_TAG].index <= step).sum())
    if run.elapsed_seconds is not None:
        seconds = float(np.interp(step, run.elapsed_seconds.index, run.elapsed_seconds))
    return SolvePoint(step, episodes, seconds)


def compute_best_mean(returns: pd.Series) -> pd.Series:
    """The best mean of 100 episodes so far. Format 1's own tag also counts the means of fewer episodes."""
    return returns.rolling(min(100, len(returns))).mean().dropna().cummax()


def get_final_scores(group: RunGroup, tag: str) -> list[float]:
    """Each seed's last value. For training returns, the mean of its last 100 episodes, or else its log's own mean."""
    scores = []
    for run in group.runs:
        if tag in run.curves:
            window = 100 if tag == EPISODE_RETURN_TAG else 1
            scores.append(float(run.curves[tag].iloc[-window:].mean(skipna=False)))
        elif tag == EPISODE_RETURN_TAG and MEAN_RETURN_TAG in run.curves:
            scores.append(float(run.curves[MEAN_RETURN_TAG].iloc[-1]))
    return scores


def select_score_tag(groups: list[RunGroup]) -> str:
    """The evaluation return if every run has it, or else the training return."""
    has_evaluations = all(EVAL_RETURN_TAG in run.curves for group in groups for run in group.runs)
    return EVAL_RETURN_TAG if has_evaluations else EPISODE_RETURN_TAG


def describe_score(tag: str) -> str:
    descriptions = {
        EPISODE_RETURN_TAG: "the mean return of the last 100 training episodes",
        EVAL_RETURN_TAG: "the last evaluation return",
    }
    return descriptions.get(tag, f"the last value of {tag}")


def compute_cost_below_goal(run: Run) -> float:
    """Steps below the goal times updates per step, so that a slow start, a later drop and compute all count."""
    target = find_goal(run, None)
    fraction = 1 - float((compute_goal_margin(run, *target) >= 0).mean()) if target else 1.0
    return fraction * run.steps * float(run.flags.get("updates_per_step", 1))


def rank_group(group: RunGroup) -> tuple[float, float, float]:
    """The fraction of seeds that solve, minus the mean cost, and the mean evaluation return."""
    solved_fraction = float(np.mean([find_solve_point(run) is not None for run in group.runs]))
    cost = float(np.mean([compute_cost_below_goal(run) for run in group.runs])) if solved_fraction else 0.0
    return solved_fraction, -cost, float(np.mean([run.curves[EVAL_RETURN_TAG].mean() for run in group.runs]))


def select_best_groups(groups: list[RunGroup]) -> tuple[list[RunGroup], str]:
    """The best of the longest groups, and the reason. Tied groups are ordered by their count of non-default flags."""
    *_, longest = partition_by_length(groups).values()
    ranks = [rank_group(group) for group in longest]
    best_rank = max(ranks)
    best = [group for group, rank in zip(longest, ranks, strict=True) if all(map(is_tie, rank, best_rank))]
    best.sort(key=lambda group: (len(group.changed_flags), group.name))
    solved_fraction, negative_cost, mean_return = best_rank
    if not solved_fraction:
        return (
            best,
            f"none reached the goal, so the highest mean evaluation return decides ({format_number(mean_return)})",
        )
    run_count = len(best[0].runs)
    return best, (
        f"{round(solved_fraction * run_count)} of {run_count} seeds reached the goal, with the lowest cost below it "
        f"({-negative_cost:,.0f} steps times updates per step)"
    )


def describe_best_groups(labels: list[str], reason: str) -> str:
    if len(labels) == 1:
        return f"the best is {labels[0]}: {reason}"
    return f"there is a tie for best between {' and '.join(labels)}: {reason}"
