"""Scores: their intervals, the goal, and comparing runs at one step."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.fake_runs import (
    SPECIAL_TEXT,
    load_groups,
    run_to_csv,
    write_events,
    write_run,
)

from plots.__main__ import main
from plots.scores import select_best_groups
from plots.statistics import compute_confidence_interval, format_number


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_confidence_interval_coverage(seeds):
    """Over 1,000 draws, a fraction of 95% has a standard error of 0.7%. A bootstrap covers 75% at three seeds."""
    draws = np.random.default_rng(seeds).normal(100, 20, (1000, 2, seeds))
    means = [compute_confidence_interval(one) for one, _ in draws]
    gaps = [compute_confidence_interval(one, other) for one, other in draws]
    assert 0.93 <= np.mean([each.low <= 100 <= each.high for each in means]) <= 0.97
    assert 0.02 <= np.mean([not each.low <= 0 <= each.high for each in gaps]) <= 0.065


def test_difference_uses_welch_interval():
    one, other = [1, 5, 30], [2, 3, 3, 4, 5, 2]
    assert compute_confidence_interval(one, other)[1:] == pytest.approx(
        stats.ttest_ind(one, other, equal_var=False).confidence_interval()
    )


@pytest.mark.parametrize(
    ("samples", "text"),
    [([[7]], "7"), ([[7, 7]], "7 (7 to 7)"), ([[7, 9], [1]], "7"), ([[]], "-"), ([[7, 9], []], "-")],
)
def test_confidence_interval_of_degenerate_samples(samples, text):
    assert str(compute_confidence_interval(*samples)) == text


@pytest.mark.parametrize("tag", ["Train_AverageReturn", "Eval_AverageReturn", "rollout/ep_rew_mean", "episode_reward"])
def test_goal_uses_external_return_tag(tag):
    write_events(
        "external/q2_dqn_1_LunarLander-v3_01-01-2022_00-00-00", {tag: [(10, 0), (20, 100)], "loss": [(10, 99)]}
    )
    assert run_to_csv("table", "external", "--goal", "50")[["solved", "steps_to_solve"]].to_numpy().tolist() == [
        [1, 20]
    ]
    assert run_to_csv("table", "external", "--goal", "101").solved.tolist() == [0]


def test_goal_is_undefined_without_returns(capsys):
    write_events("external/a", {"reward_loss": [(10, 99)]})
    main(["table", "external", "--goal", "50"])
    header, row = capsys.readouterr().out.splitlines()[:2]
    assert (header.split()[-1], row.split()[-1]) == ("solved", "-")


def test_table_matches_known_values():
    for seed in (1, 2, 3):
        write_run("base", seed, [seed] * 100)
        write_run(SPECIAL_TEXT, seed, [0] * 50 + [200 if seed < 3 else 197] * 150)
    write_run("base", 4, [1000], finished=False)
    table = run_to_csv("table", "runs", "--baseline", "base").set_index("name")
    base = table.loc["base"]
    assert base[["n", "train", "train_seeds", "solved"]].tolist() == [3, 2, "[1.0, 2.0, 3.0]", 0]
    margin = 4.303 / 3**0.5  # Student's t for 2 degrees of freedom, times the standard error
    assert [base.train_low, base.train_high] == pytest.approx([2 - margin, 2 + margin], abs=1e-3)
    odd = table.loc[f"'{SPECIAL_TEXT}"]
    assert odd[["solved", "steps_to_solve", "episodes_to_solve", "seconds_to_solve"]].tolist() == [2, 1500, 150, 300]
    welch = stats.ttest_ind([200, 200, 197], [1, 2, 3], equal_var=False).confidence_interval()
    assert [odd.train_diff, odd.train_diff_low, odd.train_diff_high] == pytest.approx([197, *welch])
    main(["table", "runs", "--out", "t.md"])
    assert r"=\_\$a\$ \#b 50% \<c\>\|\*d\*" in Path("t.md").read_text()
    assert "| 2 (-0.484 to 4.48) | 1, 2, 3 |" in Path("t.md").read_text()


@pytest.mark.parametrize(
    ("candidate", "seeds", "updates", "wins"),
    [
        ("sooner", [[0, 1, 1, 1, 1]] * 2, 1, True),
        ("sooner_but_falls", [[1, 0, 1, 0, 0]] * 2, 1, False),
        ("twice_as_soon_at_four_times_the_compute", [[0, 1, 1, 1, 1]] * 2, 4, False),
        ("worth_its_compute", [[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]], 2, True),
        ("lucky", [[1, 1, 1, 1, 1]] * 2 + [[0, 0, 0, 0, 0]], 1, False),
    ],
)
def test_best_group_ranks_solve_rate_then_cost(candidate, seeds, updates, wins):
    for name, runs, count in ("plain", [[0, 0, 1, 1, 1]] * 2, 1), (candidate, seeds, updates):
        for seed, at_goal in enumerate(runs):
            write_run(
                name, seed, [1000 * x for x in at_goal], env="InvertedPendulum-v5", changed={"updates_per_step": count}
            )
    write_run("smoke", 1, [1000], env="InvertedPendulum-v5")
    (best,), reason = select_best_groups(load_groups("runs"))
    assert (
        best.name == (candidate if wins else "plain")
        and "2 of 2 seeds" in reason
        and f"({10 if wins else 20} steps" in reason
    )


def test_best_group_falls_back_to_mean_evaluation():
    write_run("low", 1, [1, 2], env="InvertedPendulum-v5")
    write_run("high", 1, [3, 2], env="InvertedPendulum-v5", changed={"updates_per_step": 4})
    assert select_best_groups(load_groups("runs"))[0][0].name == "high"


@pytest.mark.parametrize(("value", "text"), [(5e-15, "0"), (-5e-15, "0"), (2e-5, "2e-05"), (float("nan"), "-")])
def test_format_number_hides_rounding_error(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize(("episodes", "warned"), [(100, False), (97, False), (300, True)])
def test_table_warns_of_unequal_lengths(episodes, warned, capsys):
    write_run("q5_ddpg", 1, [1] * 100, env="HalfCheetah-v5")
    write_run("q7_td3_best", 1, [2] * episodes, env="HalfCheetah-v5")
    main(["table", "runs", "--baseline", "q5_ddpg"])
    assert (f"ran for {10 * episodes:,} steps, and q5_ddpg for 1,000" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("until", ["1500", "1.5e3", "1_500"])
def test_until_equals_shorter_runs(until):
    for root, extra in ("short", 0), ("long", 70):
        for seed in 1, 2:
            write_run("a", seed, range(seed, seed + 150 + extra), root=root, finished=not extra)
            write_run("b", seed, range(0, (150 + 2 * extra) * seed, seed), root=root)
    for command in ["table", "--baseline", "a", "--goal", "120"], ["curves", "--smooth", "5"]:
        pd.testing.assert_frame_equal(run_to_csv(*command, "long", "--until", until), run_to_csv(*command, "short"))


def test_until_excludes_only_short_unfinished_runs(capsys):
    for name, episodes, finished in ("there", 10, False), ("behind", 9, False), ("ended", 5, True):
        write_run(name, 1, [1] * episodes, finished=finished)
    table = run_to_csv("table", "runs", "--until", "100", "--baseline", "there")
    assert dict(zip(table.name, table.steps, strict=True)) == {"there": 100, "ended": 50}
    notes = capsys.readouterr().err
    assert "unfinished: LunarLander-v3__behind__1__1\n" in notes and "with --until 50." in notes


@pytest.mark.parametrize("until", ["0", "-5", "0.5", "nan", "inf", "300k", "", "9"])
def test_invalid_until_names_fix(until, capsys):
    write_run("a", 1, [1, 2])
    with pytest.raises(SystemExit) as stop:
        main(["table", "runs", "--until", until])
    assert ("a later step" if until == "9" else "such as 300000 or 3e5") in f"{stop.value} {capsys.readouterr().err}"


def test_until_includes_first_vector_step_past_limit():
    write_run("a", 1, [1, 2, 3], steps=[64, 128, 192], changed={"num_envs": 32}, algorithm="DQN")
    assert run_to_csv("table", "runs", "--until", "100")["eval"].tolist() == [2]


def test_table_scores_tag_and_lists_pooled_runs(capsys):
    for seed in 1, 2:
        write_events(f"logs/sac_{seed}", {"loss": [(10, 9), (20, seed)]})
    (row,) = run_to_csv("table", "logs", "--tag", "loss").to_dict("records")
    assert (row["value"], json.loads(row["runs"])) == (1.5, ["sac_1", "sac_2"])
    assert "Pooled as sac: sac_1, sac_2" in capsys.readouterr().out


def test_latex_table_has_method_columns_and_row_per_length():
    for seed in 1, 2, 3:
        write_run("a_b", seed, [0, seed], env="A-v0")
    write_run("c", 1, [0, 2e-5], env="A-v0")
    write_run("c", 1, [0, 7], env="B-v0")
    write_run("a_b", 1, [0, 0, 8], env="B-v0")
    main(["table", "runs", "--label", "c=--x 5% & <y>", "--out", "table.tex"])
    assert Path("table.tex").read_text().splitlines()[3:] == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"Environment & Steps & a\_b & -{}-x 5\% \& \textless{}y\textgreater{} \\",
        r"\midrule",
        r"A-v0 & 20 & $2 \pm 2.48$ (3) & $2 \times 10^{-5}$ (1) \\",
        r"B-v0 & 20 & -- & $7$ (1) \\",
        r"B-v0 & 30 & $8$ (1) & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_closed_stdout_exits_quietly_with_the_output_file_written():
    write_run("local", 1, [1])
    with mock.patch("sys.stdout.write", side_effect=BrokenPipeError), pytest.raises(SystemExit, match=r"^1$"):
        main(["table", "runs", "--out", "scores.csv"])
    assert "local" in Path("scores.csv").read_text()
