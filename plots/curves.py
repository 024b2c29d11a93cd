"""Learning curves: the mean over seeds, with a band for their spread."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

from .errors import InputError
from .figures import Style, add_legend, add_shared_legend, assign_styles, create_subplots, save_figure
from .groups import RunGroup, filter_runs, get_runs, require_tag
from .output import warn, write_csv
from .runs import Run
from .statistics import CONFIDENCE_LEVEL
from .tags import BEST_RETURN_TAG, EPISODE_RETURN_TAG, EPSILON_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG, Q_BIAS_TAG

Y_LABELS = {
    MEAN_RETURN_TAG: "Mean return of the last 100 episodes",
    BEST_RETURN_TAG: "Best mean return so far",
    EPISODE_RETURN_TAG: "Return per episode",
    EVAL_RETURN_TAG: "Evaluation return",
    Q_BIAS_TAG: "Q bias (estimate minus return)",
    EPSILON_TAG: "Epsilon",
}
X_LABELS = {"steps": "Environment steps", "time": "Wall-clock time (s)", "episodes": "Episodes"}
X_COLUMNS = {"steps": "step", "time": "seconds", "episodes": "episode"}
BAND_DESCRIPTIONS = {
    "range": "Bands: lowest to highest seed.",
    "ci": "Bands: 95% confidence interval of the mean.",
    "std": "Bands: one standard deviation.",
    "none": "",
}


@dataclass(frozen=True)
class CurveOptions:
    smooth: float = 0
    x_axis: str = "steps"
    band: str = "range"
    size: tuple[float, float] | None = None  # of the entire figure, in inches
    column_count: int = 2


def smooth_curve(curve: pd.Series, smooth: float) -> pd.Series:
    """Below 1, an exponential weight as in TensorBoard; from 1, a moving mean of that many points."""
    window = curve.ewm(alpha=1 - smooth) if smooth < 1 else curve.rolling(int(smooth), min_periods=1)
    return window.mean()


def compute_band(seeds: pd.DataFrame, band: str) -> tuple[pd.Series, pd.Series]:
    """The lower and upper edge, from a table with a row per seed."""
    if band == "range":
        return seeds.min(), seeds.max()
    if band == "ci":
        half_width = seeds.sem() * stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, seeds.count() - 1)
    else:
        half_width = seeds.std() if band == "std" else np.nan
    return seeds.mean() - half_width, seeds.mean() + half_width


def average_seeds(curves: list[pd.Series], smooth: float = 0, band: str = "range") -> pd.DataFrame:
    """Mean, low, high and n at each x. A seed counts only between its own first and last x."""
    curves = [smooth_curve(curve, smooth).groupby(level=0).mean() for curve in curves]
    x = np.unique(np.concatenate([curve.index for curve in curves]))
    # Seeds end their episodes at different steps. Trim those edges, where the mean would jump.
    start = max(curve.index[0] for curve in curves)
    end = min(curve.index[-1] for curve in curves)
    margin = 0.05 * (x[-1] - x[0])
    x = x[(x >= start) | (start - x[0] > margin)]
    x = x[(x <= end) | (x[-1] - end > margin)]
    rows = [np.interp(x, curve.index, curve, left=np.nan, right=np.nan) for curve in curves]
    seeds = pd.DataFrame(np.array(rows), columns=x)
    seed_count = seeds.count()
    low, high = compute_band(seeds, band)
    return pd.DataFrame(
        {"mean": seeds.mean(), "low": low.where(seed_count > 1), "high": high.where(seed_count > 1), "n": seed_count}
    )


def has_x_axis(run: Run, x_axis: str) -> bool:
    if x_axis == "time":
        return run.elapsed_seconds is not None
    return x_axis == "steps" or EPISODE_RETURN_TAG in run.curves


def get_curve(run: Run, tag: str, x_axis: str) -> pd.Series:
    curve = run.curves[tag]
    if x_axis == "episodes":
        end_steps = run.curves[EPISODE_RETURN_TAG].index
        if curve.index.equals(end_steps):  # One point per episode, of which several can share a step.
            return curve.set_axis(np.arange(1, len(curve) + 1))
        return curve.set_axis(end_steps.searchsorted(curve.index, side="right"))
    if x_axis == "time" and run.elapsed_seconds is not None:
        elapsed = run.elapsed_seconds.groupby(level=0).max()
        steps = curve.index.to_numpy()
        # Outside the timed steps, the nearest one's mean speed is assumed.
        nearest_steps = np.clip(steps, elapsed.index[0], elapsed.index[-1])
        seconds = np.interp(steps, elapsed.index, elapsed) * np.maximum(steps, 1) / np.maximum(nearest_steps, 1)
        return curve.set_axis(seconds)
    return curve


def get_curves(group: RunGroup, tag: str, x_axis: str = "steps") -> list[pd.Series]:
    return [get_curve(run, tag, x_axis) for run in group.runs if tag in run.curves]


def describe_seed_count(tables: list[pd.DataFrame]) -> str:
    counts = sorted({table.n.max() for table in tables})
    text = f"n={counts[0]}" if len(counts) == 1 else f"n={counts[0]} to {counts[-1]}"
    final_counts = [table.n.iloc[-1] for table in tables if table.n.iloc[-1] < table.n.max()]
    return f"{text}, {min(final_counts)} at the end" if final_counts else text


def draw_line(axes: Axes, table: pd.DataFrame, label: str, style: Style) -> None:
    default_style: Style = {"marker": "o"} if len(table) < 3 else {}
    (line,) = axes.plot(table.index, table["mean"], **(default_style | style))
    line.set_gid(f"{label} ({describe_seed_count([table])})")
    if table.low.notna().any():
        axes.fill_between(table.index, table.low, table.high, color=style["color"], alpha=0.17, linewidth=0)


def label_axes(axes: Axes, groups: list[RunGroup], tag: str, x_axis: str = "steps") -> None:
    """An external curve keeps its own name, since it may not be a mean of 100 episodes."""
    source_tags = [run.tag_aliases.get(tag, tag) for run in get_runs(groups)]
    names = [Y_LABELS.get(tag, tag) if source in (tag, EPISODE_RETURN_TAG) else source for source in source_tags]
    axes.set(xlabel=X_LABELS[x_axis], ylabel="\nor ".join(dict.fromkeys(names)))
    if x_axis == "steps":
        axes.ticklabel_format(axis="x", style="sci", scilimits=(0, 0))


def draw_curves(axes: Axes, groups: list[RunGroup], tag: str, styles: dict[str, Style] | None = None) -> None:
    """One subplot of a report figure, with a legend of its own."""
    styles = styles or assign_styles(groups)
    for group in groups:
        if curves := get_curves(group, tag):
            draw_line(axes, average_seeds(curves), group.label, styles[group.label])
    label_axes(axes, groups, tag)
    axes.set_title(groups[0].env)
    add_legend(axes)


def select_default_tag(runs: list[Run]) -> str:
    """The 100-episode mean, unless some log has only episode returns and every other has those too."""
    has_episode_returns = all(EPISODE_RETURN_TAG in run.curves for run in runs)
    if has_episode_returns and any(MEAN_RETURN_TAG in run.tag_aliases for run in runs):
        return EPISODE_RETURN_TAG
    tags = {tag for run in runs for tag in run.curves}
    if len(tags) == 1:
        return tags.pop()
    return EVAL_RETURN_TAG if EVAL_RETURN_TAG in tags and MEAN_RETURN_TAG not in tags else MEAN_RETURN_TAG


def require_x_axis(groups: list[RunGroup], x_axis: str) -> list[RunGroup]:
    excluded = [run.path.name for run in get_runs(groups) if not has_x_axis(run, x_axis)]
    if not (groups := filter_runs(groups, lambda run: has_x_axis(run, x_axis))):
        raise InputError(f"--x-axis {x_axis} is not recorded in these logs. Use --x-axis steps.")
    if excluded:
        warn(f"Excluded, as they do not record --x-axis {x_axis}: {', '.join(excluded)}")
    return groups


def compute_curve_table(group: RunGroup, tag: str, options: CurveOptions) -> pd.DataFrame:
    table = average_seeds(get_curves(group, tag, options.x_axis), options.smooth, options.band)
    return table.rename_axis(X_COLUMNS[options.x_axis])


def build_curves_figure(groups: list[RunGroup], tag: str, options: CurveOptions) -> Figure:
    envs = list(dict.fromkeys(group.env for group in groups))
    if len(envs) == 2 and "" in envs:  # A log with no environment is compared with the only one that is named.
        envs.remove("")
    figure, subplots = create_subplots(len(envs), options.column_count, (4.8, 3.6))
    if options.size:
        figure.set_size_inches(options.size)
    styles = assign_styles(groups)
    tables_by_label = defaultdict(list)
    for axes, env in zip(subplots, envs, strict=True):
        env_groups = [group for group in groups if group.env == env or group.env not in envs]
        for group in env_groups:
            table = compute_curve_table(group, tag, options)
            tables_by_label[group.label].append(table)
            draw_line(axes, table, group.label, styles[group.label])
        label_axes(axes, env_groups, tag, options.x_axis)
        axes.set_title(env)
    has_seeds = any(len(group.runs) > 1 for group in groups)
    legend_title = f"Lines: mean over seeds. {BAND_DESCRIPTIONS[options.band]}" if has_seeds else ""
    entries = {f"{label} ({describe_seed_count(tables)})": styles[label] for label, tables in tables_by_label.items()}
    legend_height = add_shared_legend(figure, entries, legend_title)
    if options.size:
        compact_axis_labels(subplots, options.size[1] - legend_height, options.x_axis)
    else:
        figure.set_figheight(figure.get_figheight() + legend_height)
    return figure


def compact_axis_labels(subplots: list[Axes], total_height: float, x_axis: str) -> None:
    """In a small figure, the y label would be taller than its subplot, and an exponent would overlap the x label."""
    for axes in subplots:
        if x_axis == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if spec := axes.get_subplotspec():
            line_length = max(12, int(11 * total_height / spec.get_geometry()[0]))  # about 11 characters an inch
            axes.set_ylabel(textwrap.fill(axes.get_ylabel(), line_length, break_long_words=False))


def write_curves(groups: list[RunGroup], tag: str | None, options: CurveOptions, path: Path) -> None:
    """A subplot per environment, or the same numbers as CSV."""
    tag = tag or select_default_tag(get_runs(groups))
    groups = require_x_axis(require_tag(groups, tag), options.x_axis)
    if path.suffix.lower() == ".csv":
        tables = {(group.env, group.label): compute_curve_table(group, tag, options) for group in groups}
        write_csv(pd.concat(tables, names=["env", "name"]).reset_index(), path)
    else:
        save_figure(build_curves_figure(groups, tag, options), path)
