"""Normalized scores across environments, after Agarwal et al. 2021, arXiv:2108.13264."""

import textwrap
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import statistics
from .errors import InputError
from .figures import BLACK, Style, add_shared_legend, assign_styles, create_subplots, save_figure
from .groups import RunGroup, partition_by_length, require_finished_runs, require_tag
from .labels import disambiguate_labels
from .output import warn, write_csv
from .readers.reference_scores import read_reference_scores
from .scores import describe_score, get_final_scores, select_score_tag
from .statistics import Estimate, format_number

ScoresByMethod = dict[str, list[np.ndarray]]  # for each label, an array of runs per environment


def collect_scores(groups: list[RunGroup], tag: str) -> dict[str, dict[str, np.ndarray]]:
    """Final scores by environment and method, for the environments that every method ran on."""
    scores: dict[str, dict[str, np.ndarray]] = {}
    for group in groups:
        values = np.array(get_final_scores(group, tag))
        if len(values) < len(group.runs) or not np.isfinite(values).all():
            raise InputError(f"a run of {group.label} on {group.env} has no finite {tag}. Omit it, or give --tag.")
        scores.setdefault(group.env, {})[group.label] = values
    methods = {group.label for group in groups}
    missing = {env: sorted(methods - by_method.keys()) for env, by_method in scores.items()}
    details = "; ".join(f"{env or '(unknown)'} lacks {', '.join(names)}" for env, names in missing.items() if names)
    if all(missing.values()):
        raise InputError(f"no environment has runs of every method: {details}. Name fewer runs, or use --label.")
    if details:
        warn(f"Excluded environments: {details}.")
    scores = {env: by_method for env, by_method in scores.items() if not missing[env]}
    for env in scores:
        lengths = list(partition_by_length([group for group in groups if group.env == env]))
        if len(lengths) > 1:
            raise InputError(
                f"the runs on {env} have lengths from {lengths[0]:,} to {lengths[-1]:,} steps. "
                f"Compare them with --until {lengths[0]}."
            )
    return scores


def select_reference_scores(
    scores: dict[str, dict[str, np.ndarray]], path: Path | None
) -> dict[str, tuple[float, float]]:
    if path:
        references = read_reference_scores(path)
        if missing := [env for env in scores if env not in references]:
            raise InputError(f"--reference-scores {path} has no row for {', '.join(missing)}. Add one for each.")
        return {env: references[env] for env in scores}
    references = {}
    for env, by_method in scores.items():
        values = np.concatenate(list(by_method.values()))
        if statistics.is_tie(values.min(), values.max()):
            warn(f"Excluded {env}: every run scores {format_number(values[0])}, so there is no range to normalize by.")
        else:
            references[env] = values.min(), values.max()
    if not references:
        raise InputError("no environment has runs with different scores. Give --reference-scores.")
    return references


def select_pairs(groups: list[RunGroup], baseline_name: str | None) -> list[tuple[str, str]]:
    """Each method with the baseline, or else every pair of methods."""
    methods = list(dict.fromkeys(group.label for group in groups))
    if baseline_name is None:
        return [(method, baseline) for baseline, method in combinations(methods, 2)]
    matches = {group.label for group in groups if baseline_name in (group.name, group.label)}
    if len(matches) != 1:
        raise InputError(f"--baseline {baseline_name!r} must name one of these:\n  " + "\n  ".join(methods))
    baseline = matches.pop()
    return [(method, baseline) for method in methods if method != baseline]


def compute_profiles(scores: ScoresByMethod) -> pd.DataFrame:
    """A column per method, indexed by every threshold at which a profile changes."""
    values = np.unique(np.concatenate([array for arrays in scores.values() for array in arrays]))
    thresholds = np.r_[values[0] - 0.05 * (np.ptp(values) or 1), values]
    profiles = {method: statistics.compute_performance_profile(arrays, thresholds) for method, arrays in scores.items()}
    return pd.DataFrame(profiles, index=thresholds)


def describe_missing_intervals(estimates: list[Estimate], name: str, min_run_count: int) -> str:
    if all(estimate.has_interval for estimate in estimates):
        return ""
    return (
        f"Where the {name} has no interval, there are too few runs for 95% coverage: it needs {min_run_count} per "
        "method and environment, and resamples that differ."
    )


def draw_estimates(axes: Axes, estimates: dict[str, Estimate], colors: list[str]) -> None:
    for index, (estimate, color) in enumerate(zip(estimates.values(), colors, strict=True)):
        axes.plot(
            [estimate.low, estimate.high], [index, index], color=color, linewidth=7, alpha=0.4, solid_capstyle="butt"
        )
        axes.plot(estimate.value, index, "o", color=color)
    axes.set_yticks(range(len(estimates)), [textwrap.fill(label, 24) for label in estimates])
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def build_aggregate_figure(
    means: dict[str, Estimate],
    profiles: pd.DataFrame,
    probabilities: dict[tuple[str, str], Estimate],
    styles: dict[str, Style],
    note: str,
) -> Figure:
    height = max(3.2, 0.4 * max(len(means), len(probabilities)))
    figure, subplots = create_subplots(3 if probabilities else 2, 3, (4.0, height))
    draw_estimates(subplots[0], means, [styles[method]["color"] for method in means])
    subplots[0].set(title="Interquartile mean", xlabel="Normalized score")
    for method in profiles:
        subplots[1].step(profiles.index, profiles[method], where="post", **styles[method])
    subplots[1].set(title="Performance profile", xlabel="Normalized score τ", ylabel="Fraction of runs above τ")
    subplots[0].set_xlim(subplots[1].get_xlim())  # A tight axis would exaggerate a small difference.
    if probabilities:
        estimates = {f"{method} > {baseline}": estimate for (method, baseline), estimate in probabilities.items()}
        draw_estimates(subplots[2], estimates, [styles[method]["color"] for method, _ in probabilities])
        subplots[2].axvline(0.5, color=BLACK, linewidth=0.8, linestyle=":")
        subplots[2].set(title="Probability of improvement", xlabel="Probability", xlim=(-0.05, 1.05))
    figure.set_figheight(height + add_shared_legend(figure, styles, note))
    return figure


def build_aggregate_table(
    means: dict[str, Estimate], profiles: pd.DataFrame, probabilities: dict[tuple[str, str], Estimate]
) -> pd.DataFrame:
    rows = [{"metric": "iqm", "name": method} | estimate._asdict() for method, estimate in means.items()]
    for (method, baseline), estimate in probabilities.items():
        rows.append({"metric": "improvement_probability", "name": method, "baseline": baseline} | estimate._asdict())
    for method in profiles:
        for threshold, fraction in profiles[method].items():
            rows.append({"metric": "profile", "name": method, "threshold": threshold, "value": fraction})
    return pd.DataFrame(rows, columns=["metric", "name", "baseline", "threshold", "value", "low", "high"])


def write_aggregate(
    groups: list[RunGroup], tag: str | None, reference_path: Path | None, baseline_name: str | None, path: Path
) -> None:
    groups = require_finished_runs(groups)
    groups = disambiguate_labels(require_tag(groups, tag) if tag else groups)
    tag = tag or select_score_tag(groups)
    pairs = select_pairs(groups, baseline_name)
    raw_scores = collect_scores(groups, tag)
    references = select_reference_scores(raw_scores, reference_path)
    scores: ScoresByMethod = {group.label: [] for group in groups}
    for env, (low, high) in references.items():
        for method, values in raw_scores[env].items():
            scores[method].append((values - low) / (high - low))
    for method, arrays in scores.items():
        if len(set(map(len, arrays))) > 1:
            warn(f"{method} has unequal run counts, so its interquartile mean weights the environments unequally.")

    means = {method: statistics.estimate_interquartile_mean(arrays) for method, arrays in scores.items()}
    profiles = compute_profiles(scores)
    probabilities = {
        (method, baseline): statistics.estimate_improvement_probability(scores[method], scores[baseline])
        for method, baseline in pairs
    }
    source = f"the scores in {reference_path.name}" if reference_path else "the lowest and highest of these runs"
    has_intervals = any(estimate.has_interval for estimate in [*means.values(), *probabilities.values()])
    sentences = [
        f"Score: {describe_score(tag)}. In each environment ({len(references)} in all), 0 and 1 are {source}.",
        "Intervals: 95%, by stratified bootstrap." if has_intervals else "",
        describe_missing_intervals([*means.values()], "interquartile mean", statistics.MIN_IQM_RUN_COUNT),
        describe_missing_intervals([*probabilities.values()], "probability", statistics.MIN_IMPROVEMENT_RUN_COUNT),
    ]
    notes = list(filter(None, sentences))

    for env, (low, high) in references.items():
        print(f"Reference scores on {env}: {format_number(low)} is 0, and {format_number(high)} is 1")
    for method, estimate in means.items():
        print(f"Interquartile mean of {method}, over {sum(map(len, scores[method]))} runs: {estimate}")
    for (method, baseline), estimate in probabilities.items():
        print(f"Probability that {method} improves on {baseline}: {estimate}")
    print("\n".join(notes))
    if path.suffix.lower() == ".csv":
        write_csv(build_aggregate_table(means, profiles, probabilities), path)
    else:
        figure = build_aggregate_figure(means, profiles, probabilities, assign_styles(groups), " ".join(notes))
        save_figure(figure, path)
