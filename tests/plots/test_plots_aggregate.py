"""Normalized scores across environments, and the coverage of their intervals."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support.fake_runs import (
    run_to_csv,
    write_file,
    write_run,
)

from plots import statistics
from plots.__main__ import main

DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "one_failure_in_five": lambda rng, size: rng.normal(0, 0.3, size) - 3 * (rng.random(size) < 0.2),
}
MIN_COVERAGE = 0.92  # 95%, less two standard errors of 200 trials


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 999)


def simulate_iqm_coverage(sample, run_count):
    rng = np.random.default_rng(0)
    offsets = [0, 0.7, 1.4]
    true_value = stats.trim_mean(np.concatenate([offset + sample(rng, 100_000) for offset in offsets]), 0.25)
    trials = [[offset + sample(rng, run_count) for offset in offsets] for _ in range(200)]
    return np.mean([low <= true_value <= high for _, low, high in map(statistics.estimate_interquartile_mean, trials)])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_iqm_interval_coverage_at_minimum_run_count(distribution, fewer_resamples):
    assert MIN_COVERAGE <= simulate_iqm_coverage(DISTRIBUTIONS[distribution], statistics.MIN_IQM_RUN_COUNT) < 1


def test_iqm_interval_would_miss_coverage_with_three_runs(fewer_resamples, monkeypatch):
    monkeypatch.setattr(statistics, "MIN_IQM_RUN_COUNT", 3)
    assert simulate_iqm_coverage(DISTRIBUTIONS["one_failure_in_five"], 3) < MIN_COVERAGE


def test_improvement_interval_coverage_at_minimum_run_count(fewer_resamples):
    trials = np.random.default_rng(0).normal(size=(200, 2, 2, statistics.MIN_IMPROVEMENT_RUN_COUNT))
    true_value = stats.norm.cdf(1 / np.sqrt(2))
    estimates = [statistics.estimate_improvement_probability(scores + 1, baseline) for scores, baseline in trials]
    assert MIN_COVERAGE <= np.mean([low <= true_value <= high for _, low, high in estimates]) < 1


def write_scores(scores):
    for (name, env), values in scores.items():
        for seed, value in enumerate(values):
            write_run(name, seed, [value], env=env)


SCORES = {("a", "A-v0"): [0, 2], ("a", "B-v0"): [40, 100], ("b", "A-v0"): [2, 10], ("b", "B-v0"): [0, 60]}


def test_aggregate_matches_known_values_and_omits_intervals(capsys):
    write_scores(SCORES)
    table = run_to_csv("aggregate", "runs").set_index(["metric", "name"]).sort_index()
    assert table.value["iqm"].tolist() == pytest.approx([0.3, 0.4])
    assert table.value["improvement_probability"].tolist() == [(3.5 / 4 + 1 / 4) / 2]
    assert table.value["profile", "a"].tolist() == [1, 0.75, 0.5, 0.25, 0.25, 0]
    assert table.low.isna().all()
    output = capsys.readouterr().out
    assert "too few runs" in output
    assert "0 and 1 are the lowest and highest of these runs" in output


def test_aggregate_uses_reference_scores_and_baseline():
    write_scores(SCORES)
    write_file("reference.csv", "\ufeffEnv_id;Low;High\r\nA-v0;0;1\r\nB-v0;\N{MINUS SIGN}0,5;9,5\r\n")
    table = run_to_csv("aggregate", "runs", "--reference-scores", "reference.csv", "--baseline", "b")
    assert table.value[:3].tolist() == pytest.approx([(2 + 4.05) / 2, (2 + 6.05) / 2, 1 - 4.5 / 8])


def test_aggregate_gives_intervals_with_enough_runs():
    write_scores({(name, env): np.arange(10) + (name == "b") for name in "ab" for env in ("A-v0", "B-v0")})
    table = run_to_csv("aggregate", "runs")[:3]
    assert ((table.low < table.value) & (table.value < table.high)).all()
    main(["aggregate", "runs", "--out", "out.svg"])
    assert Path("out.svg").read_text().count('id="axes_') == 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [("A-v0,0,1", "no row for B-v0"), ("A-v0,1,1", "greater than low"), ("A-v0,,1", "line 2 has '' under low")],
)
def test_invalid_reference_scores_are_rejected(rows, message):
    write_scores(SCORES)
    with pytest.raises(SystemExit, match=message):
        run_to_csv("aggregate", "runs", "--reference-scores", write_file("reference.csv", f"env_id,low,high\n{rows}\n"))


def test_aggregate_excludes_unshared_environment_and_rejects_unequal_lengths(capsys):
    write_scores(SCORES | {("a", "C-v0"): [5]})
    assert run_to_csv("aggregate", "runs").value[0] == pytest.approx(0.3)
    assert "C-v0 lacks b" in capsys.readouterr().err
    write_run("b", 1, [1, 2], env="C-v0")
    with pytest.raises(SystemExit, match="--until 10"):
        run_to_csv("aggregate", "runs")
