"""The nine subplots on which DQN and Double DQN are compared in one environment."""

from itertools import chain, cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..curves import average_seeds, draw_curves, draw_line, get_curves
from ..figures import Style, add_legend, assign_styles, create_subplots
from ..groups import RunGroup
from ..readers.native import read_final_evaluations
from ..runs import Run
from ..scores import find_solve_point
from ..tags import EPISODE_RETURN_TAG, EPSILON_TAG


def read_test_returns(run: Run) -> list[float]:
    """The returns of the final model's largest greedy --evaluate, whose seeds training never used."""
    evaluations = [evaluation for evaluation in read_final_evaluations(run.path) if not evaluation.get("eval_epsilon")]
    return max((evaluation["returns"] for evaluation in evaluations), key=len, default=[])


def draw_histograms(axes: Axes, samples: dict[str, list[float]], styles: dict[str, Style], title: str) -> None:
    edges = np.histogram_bin_edges(list(chain.from_iterable(samples.values())), 30)
    for label, values in samples.items():
        if values:
            fractions = np.r_[0, np.histogram(values, edges)[0] / len(values), 0]
            (line,) = axes.step(np.r_[edges[0], edges], fractions, where="post", **styles[label])
            line.set_gid(f"{label} ({len(values)} episodes)")
    axes.set(xlabel="Return", ylabel="Fraction of episodes", title=title)


def get_window_size(returns: pd.Series) -> int:
    return 500 if len(returns) >= 2_000 else max(1, len(returns) // 4)


def draw_training_returns(axes: Axes, groups: list[RunGroup], styles: dict[str, Style]) -> None:
    for group in groups:
        if curves := get_curves(group, EPISODE_RETURN_TAG, "episodes"):
            draw_line(axes, average_seeds(curves, smooth=20), group.label, styles[group.label])
    axes.set(xlabel="Episode", ylabel="Return (mean of 20 episodes)", title="Training")


def draw_greedy_returns(axes: Axes, groups: list[RunGroup], styles: dict[str, Style]) -> None:
    for group, marker in zip(groups, cycle("ox")):
        if returns := read_test_returns(group.runs[0])[:100]:
            (line,) = axes.plot(range(1, len(returns) + 1), returns, marker, markersize=4)
            line.set(color=styles[group.label]["color"], gid=group.label)
    axes.set(xlabel="Episode", ylabel="Return", title="Greedy episodes of the first seed")


def draw_return_against_epsilon(axes: Axes, groups: list[RunGroup], styles: dict[str, Style]) -> None:
    for group in groups:
        epsilons: list[float] = []
        returns: list[float] = []
        for run in group.runs:
            if EPISODE_RETURN_TAG in run.curves and EPSILON_TAG in run.curves:
                curve, epsilon = run.curves[EPISODE_RETURN_TAG], run.curves[EPSILON_TAG]
                epsilons.extend(np.interp(curve.index, epsilon.index, epsilon))
                returns.extend(curve)
        axes.plot(epsilons, returns, ".", color=styles[group.label]["color"], alpha=0.3, markersize=3, gid=group.label)
    axes.set(xlabel="Epsilon", ylabel="Return", title="Return against epsilon")


def draw_solve_points(axes: Axes, groups: list[RunGroup], styles: dict[str, Style], unit: str) -> None:
    tick_labels = []
    for index, group in enumerate(groups):
        values = [getattr(point, unit) for run in group.runs if (point := find_solve_point(run))]
        if values:
            axes.bar(index, np.median(values), 0.6, color=styles[group.label]["color"])
            axes.plot([index] * len(values), values, "k.")
        tick_labels.append(f"{group.label}\n{len(values)} of {len(group.runs)} solved")
    axes.set_xticks(range(len(groups)), tick_labels)
    axes.set(ylabel=f"{unit.title()} to solve", title="Median, and each seed", xlim=(-0.6, len(groups) - 0.4))


def build_comparison_figure(groups: list[RunGroup]) -> Figure:
    figure, subplots = create_subplots(9, column_count=3, subplot_size=(3.5, 3.6))
    styles = assign_styles(groups)
    # The lines often coincide, as the epsilons always do, so the upper one is dashed.
    dashed_styles = styles | {group.label: styles[group.label] | {"linestyle": "--"} for group in groups[1:]}
    first_returns: dict[str, list[float]] = {group.label: [] for group in groups}
    last_returns: dict[str, list[float]] = {group.label: [] for group in groups}
    for group in groups:
        for curve in get_curves(group, EPISODE_RETURN_TAG):
            first_returns[group.label].extend(curve.iloc[: get_window_size(curve)])
            last_returns[group.label].extend(curve.iloc[-get_window_size(curve) :])
    test_returns = {group.label: list(chain.from_iterable(map(read_test_returns, group.runs))) for group in groups}

    draw_curves(subplots[0], groups, EPSILON_TAG, dashed_styles)
    subplots[0].set_title("Exploration")
    draw_training_returns(subplots[1], groups, styles)
    draw_histograms(subplots[2], first_returns, dashed_styles, "The first training episodes")
    draw_histograms(subplots[3], last_returns, dashed_styles, "The last training episodes")
    draw_greedy_returns(subplots[4], groups, styles)
    draw_return_against_epsilon(subplots[5], groups, styles)
    draw_histograms(subplots[6], test_returns, dashed_styles, "Greedy, on unseen seeds")
    draw_solve_points(subplots[7], groups, styles, "episodes")
    draw_solve_points(subplots[8], groups, styles, "seconds")
    for axes in subplots:
        add_legend(axes)
    figure.suptitle(groups[0].env)
    return figure
