"""Estimates over seeds with 95% confidence intervals, and their formatting."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 9_999
# Runs per environment below which a bootstrap interval misses its level in tests/plots/test_aggregate.py.
MIN_IQM_RUN_COUNT = 5
MIN_IMPROVEMENT_RUN_COUNT = 10


def format_number(value: float) -> str:
    value = round(value, 9) + 0.0  # Equal returns have a spread of 0, and not of 5e-15.
    if np.isnan(value):
        return "-"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_seed_values(values: Sequence[float]) -> str:
    return ", ".join(map(format_number, values))


def is_tie(first: float, second: float) -> bool:
    """Equality up to the six significant digits of a condensed log."""
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-9)


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan

    @property
    def has_interval(self) -> bool:
        return not np.isnan(self.low)

    def __str__(self) -> str:
        interval = f" ({format_number(self.low)} to {format_number(self.high)})" if self.has_interval else ""
        return format_number(self.value) + interval


def compute_confidence_interval(values: Sequence[float], baseline: Sequence[float] | None = None) -> Estimate:
    """The mean with Student's interval, or its difference from the baseline's with Welch's. One seed has none.

    A bootstrap would be far too narrow: from three seeds, it cannot reach beyond the lowest and the highest.
    """
    samples = [values] if baseline is None else [values, baseline]
    if not all(map(len, samples)):
        return Estimate(np.nan)
    mean = float(np.mean(values) - (0 if baseline is None else np.mean(baseline)))
    if min(map(len, samples)) < 2:
        return Estimate(mean)
    if not any(map(np.ptp, samples)):
        return Estimate(mean, mean, mean)
    # SciPy warns of precision loss when one sample is constant, as when every seed reaches the maximum return.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        test = stats.ttest_1samp(values, 0) if baseline is None else stats.ttest_ind(values, baseline, equal_var=False)
    low, high = test.confidence_interval(CONFIDENCE_LEVEL)
    return Estimate(mean, float(low), float(high))


def compute_stratified_bootstrap(
    strata: Sequence[np.ndarray], statistic: Callable[..., np.ndarray], min_run_count: int
) -> Estimate:
    """Resample each stratum independently. There is no interval if one has fewer than `min_run_count` runs."""
    value = float(statistic(*strata, axis=-1))
    run_count = min(map(len, strata))
    if run_count < min_run_count:
        return Estimate(value)
    # Percentiles of a small sample are too narrow, so the level is expanded (Hesterberg 2015, arXiv:1411.5279).
    quantile = np.sqrt(run_count / (run_count - 1)) * stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, run_count - 1)
    result = stats.bootstrap(
        strata,
        statistic,
        n_resamples=RESAMPLE_COUNT,
        batch=1_000,
        vectorized=True,
        confidence_level=1 - 2 * stats.norm.sf(quantile),
        method="percentile",
        rng=np.random.default_rng(0),
    )
    low, high = result.confidence_interval
    # Zero width means that no resample differed, not that the estimate is certain.
    return Estimate(value) if low == high else Estimate(value, float(low), float(high))


def estimate_interquartile_mean(scores_by_env: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs (Agarwal et al. 2021, arXiv:2108.13264)."""

    def compute_statistic(*strata: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(np.concatenate(strata, axis=axis), 0.25, axis=axis)

    return compute_stratified_bootstrap(scores_by_env, compute_statistic, MIN_IQM_RUN_COUNT)


def estimate_improvement_probability(scores: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> Estimate:
    """The probability that a run beats a baseline run on a uniformly sampled environment. A tie counts as half."""

    def compute_statistic(*strata: np.ndarray, axis: int) -> np.ndarray:
        probabilities = [
            stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic
            / (first.shape[axis] * second.shape[axis])
            for first, second in zip(strata[: len(scores)], strata[len(scores) :], strict=True)
        ]
        return np.mean(probabilities, axis=0)

    return compute_stratified_bootstrap([*scores, *baseline], compute_statistic, MIN_IMPROVEMENT_RUN_COUNT)


def compute_performance_profile(scores_by_env: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """The fraction of runs that score above each threshold, averaged over environments."""
    return np.mean([stats.ecdf(scores).sf.evaluate(thresholds) for scores in scores_by_env], axis=0)
