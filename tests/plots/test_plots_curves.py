"""Curves: their means, legends and labels, and which runs form one group."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.fake_runs import (
    SPECIAL_TEXT,
    load_groups,
    make_code_versions,
    run_to_csv,
    write_events,
    write_file,
    write_run,
)
from support.sweeps import (
    extend_run,
    train_quickly,
)

from benchmark.sweep import scripts
from plots.__main__ import main
from plots.curves import CurveOptions, average_seeds, build_curves_figure, draw_curves
from plots.errors import InputError
from plots.figures import create_subplots, save_figure
from plots.flags import RUNTIME_FLAGS
from plots.project import ROOT
from plots.scores import compute_best_mean
from plots.tags import EPISODE_RETURN_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG


def test_curves_do_not_extrapolate_short_seed():
    write_run("q2_dqn_1", 1, [0, 0, 0, 0])
    write_run("q2_dqn_2", 2, [4, 4], finished=False)
    table = run_to_csv("curves", "runs")
    assert table[["step", "mean", "n"]].to_numpy().tolist() == [[10, 2, 2], [20, 2, 2], [30, 0, 1], [40, 0, 1]]
    assert set(table.name) == {"q2_dqn"} and table.high.fillna(-1).tolist() == [4, 4, -1, -1]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.dictionaries(st.integers(0, 100), st.integers(-9, 9), min_size=1), min_size=1, max_size=4))
def test_average_seeds_stays_within_data(seeds):
    table = average_seeds([pd.Series(points).sort_index() for points in seeds])
    for step, row in table.iterrows():
        assert row.n == sum(min(points) <= step <= max(points) for points in seeds) > 0
        assert np.isnan(row.low) if row.n == 1 else row.low - 1e-9 <= row["mean"] <= row.high + 1e-9
    assert len(table)


@pytest.mark.parametrize(("seeds", "bands"), [(1, 0), (3, 1)])
def test_legend_shows_seed_count_and_literal_name(seeds, bands):
    for seed in range(seeds):
        write_run("_$a$", seed, [seed, 1, 2])
    _, (axes,) = create_subplots(1)
    draw_curves(axes, load_groups("runs"), MEAN_RETURN_TAG)
    (text,) = axes.get_legend().get_texts()
    assert (text.get_text(), text.get_parse_math(), len(axes.collections)) == (f"_$a$ (n={seeds})", False, bands)


def test_grouping_separates_configurations_and_drops_duplicate_seed():
    write_run("a", 1, [1])
    write_run("a", 1, [2], start_time=2)
    write_run("a", 2, [3], changed={"gamma": 0.5})
    write_run("a", 3, [4], script_hash="def")
    table = run_to_csv("curves", "runs", "runs")
    assert sorted(table["mean"]) == [2, 3, 4] and table.name.nunique() == 3 and "a [--gamma 0.5]" in set(table.name)


def test_grouping_pools_extended_seeds():
    for seed in 1, 2:
        extend_run(train_quickly("--seed", seed, "--keep-checkpoint"), 320)
    assert run_to_csv("table", "runs")[["name", "n", "steps"]].to_numpy().tolist() == [["dqn_lunar", 2, 320]]


def test_runtime_flags_match_scripts():
    script = ROOT / "dqn_atari.py"
    flag_names = scripts.get_flag_names(script)
    assert RUNTIME_FLAGS & flag_names == scripts.get_runtime_flags(script) & flag_names


def test_labels_and_smoothing():
    one, two = write_run("a", 1, [0, 2, 4]), write_run("b", 1, [0])
    assert run_to_csv("curves", str(one), "--smooth", "2")["mean"].tolist() == [0, 1, 3]
    assert set(run_to_csv("curves", "runs", "--label", "a=Mine").name) == {"Mine", "b"}
    assert set(run_to_csv("curves", str(one), str(two), "--label", "x", SPECIAL_TEXT).name) == {"x", f"'{SPECIAL_TEXT}"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["curves", "nowhere", "--out", "a.png"], "there is no nowhere"),
        (["curves", "empty", "--out", "a.png"], "It holds: notes.txt"),
        (["curves", "runs", "--tag", "nope", "--out", "a.png"], EVAL_RETURN_TAG),
        (["curves", "runs", "--label", "x", "y", "--out", "a.png"], "NAME=TEXT for any of: local"),
        (
            ["curves", "runs", "--label", "locla=x", "--out", "a.png"],
            "'locla=x' names no configuration.* any of: local",
        ),
        (["table", "runs", "--label", "local=x", "locla=y"], "'locla=y' names no configuration.* any of: local"),
        (["curves", "runs", "--out", "empty/notes.txt/a.png"], "another --out"),
        (["table", "runs", "--baseline", "nope"], "local"),
    ],
)
def test_invalid_input_error_lists_choices(argv, message):
    write_run("local", 1, [1])
    Path("empty").mkdir()
    Path("empty/notes.txt").touch()
    with pytest.raises(SystemExit, match=message):
        main(argv)


def test_best_mean_needs_full_window():
    best = compute_best_mean(pd.Series([1000.0] + [0.0] * 100 + [20.0] * 100))
    assert (best.index[0], best.iloc[0], best.iloc[10], best.iloc[-1]) == (99, 10, 10, 20)


@pytest.mark.parametrize(
    ("config", "labels"),
    [
        (dict(script_hash="def", code=make_code_versions(bbb=0)), {"a [script abc]", "a [script def]"}),
        (dict(code=make_code_versions(bbb=0)), {"a [environment aaa]", "a [environment bbb]"}),
        (dict(code=make_code_versions(aaa=0), planned_steps=2000), {"a", "a [extended from 2,000 steps]"}),
        (dict(code=make_code_versions(aaa=0, bbb=1500)), {"a", "a [code edited at step 1,500]"}),
    ],
)
def test_label_names_only_distinguishing_detail(config, labels):
    write_run("a", 1, [1], code=make_code_versions(aaa=0))
    write_run("a", 2, [2], **config)
    assert set(run_to_csv("table", "runs").name) == labels


def test_label_ignores_excluded_groups():
    write_run("a", 1, [1])
    write_run("a", 2, [2], script_hash="def", finished=False)
    assert run_to_csv("table", "runs").name.tolist() == ["a"]


def load_many_groups(count):
    columns = ",".join(f"group{i} - return" for i in range(count))
    Path("many.csv").write_text(f"Step,{columns}\n" + "".join(f"{step}{',1' * count}\n" for step in range(4)))
    return load_groups("many.csv")


def test_long_legend_fits_with_distinct_styles(capsys):
    figure, (axes,) = create_subplots(1)
    draw_curves(axes, load_many_groups(40), MEAN_RETURN_TAG)
    save_figure(figure, Path("many.png"))
    figure.draw_without_rendering()
    box = axes.get_legend().get_window_extent()
    assert len(axes.get_legend().texts) == 40 and not capsys.readouterr().err
    assert 0 <= box.y0 < box.y1 <= axes.xaxis.label.get_window_extent().y0
    assert axes.bbox.height / figure.dpi > 2.5
    assert len({(line.get_color(), line.get_linestyle(), line.get_marker()) for line in axes.lines}) == 40


def test_too_many_groups_are_rejected():
    with pytest.raises(InputError, match="there are 150. Name fewer runs"):
        draw_curves(create_subplots(1)[1][0], load_many_groups(150), MEAN_RETURN_TAG)


def test_figure_reports_missing_glyph(capsys):
    write_run("a", 1, [1, 2])
    main(["curves", "runs", "--label", "é中", "--out", "a.png"])
    assert "No font has a glyph for 中 (U+4E2D), so a.png" in capsys.readouterr().err


@pytest.mark.parametrize(("band", "half_width"), [("range", 1), ("std", 1), ("ci", 4.3027 / 3**0.5), ("none", np.nan)])
def test_band_width(band, half_width):
    for seed in 1, 2, 3:
        write_run("a", seed, [seed])
    (row,) = run_to_csv("curves", "runs", "--band", band)[["low", "high"]].to_numpy()
    assert row == pytest.approx([2 - half_width, 2 + half_width], abs=1e-3, nan_ok=True)


def test_x_axis_takes_time_or_episodes():
    write_run("native", 1, [1, 2, 3], steps=[10, 10, 30])
    write_events("runs/events", {EPISODE_RETURN_TAG: [(10, 1), (20, 2)]})
    write_file("runs/monitored/monitor.csv", "r,l,t\n1,10,0.5\n2,10,7\n")
    table = run_to_csv("curves", "runs", "--x-axis", "time")
    assert table.groupby("name").seconds.agg(list).to_dict() == {
        "native": [2, 6],
        "events": [20, 40],
        "monitored": [0.5, 7],
    }
    table = run_to_csv("curves", "runs", "--x-axis", "episodes")
    assert table[table.name == "native"][["episode", "mean"]].to_numpy().tolist() == [[1, 1], [2, 2], [3, 3]]
    with pytest.raises(SystemExit, match="--x-axis time is not recorded"):
        run_to_csv("curves", write_file("log.csv", "Step,Value\n1,2\n"), "--x-axis", "time")


def test_figure_has_requested_size_and_columns_and_one_legend():
    for env in "A-v0", "B-v0", "C-v0":
        write_run("a", 1, [1, 2], env=env)
        write_run("_b", 1, [1, 2], env=env)
    figure = build_curves_figure(load_groups("runs"), MEAN_RETURN_TAG, CurveOptions(size=(7, 2.5), column_count=3))
    save_figure(figure, Path("out.png"))
    assert figure.get_size_inches().tolist() == [7, 2.5]
    assert figure.axes[0].get_subplotspec().get_geometry()[:2] == (1, 3)
    assert [[text.get_text() for text in legend.texts] for legend in figure.legends] == [["_b (n=1)", "a (n=1)"]]
    assert not any(axes.get_legend() for axes in figure.axes)
