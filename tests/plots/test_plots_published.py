"""Condensed runs, and the published ones that are drawn beside a user's."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.fake_runs import (
    load_groups,
    run_to_csv,
    write_file,
    write_run,
)
from support.sweeps import (
    train_quickly,
)

from plots import project
from plots.__main__ import main
from plots.project import ROOT
from plots.readers.native import read_config
from plots.tags import EPISODE_RETURN_TAG


def test_label_shows_flag_whose_default_differs(monkeypatch):
    source = (ROOT / "dqn_lunar.py").read_text()
    write_file("edited/dqn_lunar.py", source.replace("layer_norm: bool = True", "layer_norm: bool = False"))
    external = train_quickly("--no-save-model", script="edited/dqn_lunar.py")
    local = train_quickly()
    assert all("layer_norm" not in read_config(directory)["changed"] for directory in (external, local))
    assert set(run_to_csv("curves", "runs").name) == {"dqn_lunar [--layer-norm]", "dqn_lunar [--no-layer-norm]"}
    shutil.copytree(external, Path("published", external.name))
    monkeypatch.setattr(project, "PUBLISHED_DIRECTORY", Path("published"))
    assert set(run_to_csv("curves", str(local), "--published").name) == {
        "dqn_lunar",
        "published: dqn_lunar [--no-layer-norm]",
    }
    shutil.copytree(local, Path("published", local.name))
    assert set(run_to_csv("curves", str(local), "--published").name) == {
        "dqn_lunar",
        "published: dqn_lunar [--layer-norm]",
    }


def test_until_truncates_published_curves():
    write_run("q2_dqn", 1, [1, 2])
    table = run_to_csv("curves", "runs", "--published", "--until", "5e4")
    assert 40_000 < table.step[table.name.str.startswith("published")].max() <= 50_000


def test_condense_preserves_table(monkeypatch):
    for seed in (1, 2):
        write_run("a", seed, range(seed, 400))
    main(["condense", "runs", "--out", "small"])
    pd.testing.assert_frame_equal(run_to_csv("table", "runs"), run_to_csv("table", "small"))
    assert pd.read_csv("small/summary.csv").seed.tolist() == [1, 2]
    monkeypatch.setattr(project, "PUBLISHED_DIRECTORY", Path("small"))
    assert set(run_to_csv("curves", "runs", "--published").name) == {"a", "published: a"}


@pytest.mark.parametrize(
    ("name", "changed", "expected"),
    [
        ("local", {}, "plain"),
        ("local", {"gamma": 0.9, "eval_episodes": 3, "my_own_flag": 1}, "myopic"),
        ("local", {"double_q": True}, "tuned [--dueling --n-step 3]"),
        ("myopic", {}, "myopic [--gamma 0.9]"),
    ],
)
def test_published_selects_nearest_group(monkeypatch, name, changed, expected):
    write_run("plain", 1, [1, 2], changed={"total_timesteps": 20, "eval_episodes": 1}, root="external")
    write_run("myopic", 1, [1, 2], changed={"gamma": 0.9}, root="external")
    write_run("tuned", 1, [1, 2], changed={"double_q": True, "dueling": True, "n_step": 3}, root="external")
    write_run(name, 1, [1, 2], changed=changed)
    monkeypatch.setattr(project, "PUBLISHED_DIRECTORY", Path("external"))
    assert set(run_to_csv("curves", "runs", "--published").name) == {name, f"published: {expected}"}


@pytest.mark.parametrize(("episodes", "expected"), [(2, "short"), (3, "long"), (9, "long")])
def test_published_selects_longer_group_for_longer_run(monkeypatch, episodes, expected):
    write_run("short", 1, [1, 2], root="external")
    write_run("long", 1, range(5), changed={"total_timesteps": 50}, root="external")
    write_run("long_but_myopic", 1, range(9), changed={"gamma": 0.9}, root="external")
    write_run("short", 1, range(episodes))
    monkeypatch.setattr(project, "PUBLISHED_DIRECTORY", Path("external"))
    assert set(run_to_csv("curves", "runs", "--published").name) == {"short", f"published: {expected}"}


def test_condense_unfinished_omits_result():
    write_run("a", 1, range(400))
    main(["condense", "runs", "--out", "small"])
    next(Path("runs").glob("*/result.json")).unlink()  # As when a finished run is extended.
    with pytest.raises(SystemExit, match="add --unfinished"):
        main(["condense", "runs", "--out", "small"])
    main(["condense", "runs", "--out", "small", "--unfinished"])
    assert pd.read_csv("small/summary.csv").empty
    returns = "--tag", "charts/episodic_return"
    pd.testing.assert_frame_equal(run_to_csv("curves", "runs", *returns), run_to_csv("curves", "small", *returns))


def test_condense_excludes_stray_files():
    (write_run("a", 1, [1]) / "creds.json").write_text("{}")
    main(["condense", "runs", "--out", "small"])
    assert {path.name for path in Path("small").glob("*/*")} == {"config.json", "result.json", "curves.csv"}


@pytest.mark.parametrize("calls", [[["one", "two"]], [["one"], ["two"], ["one"]]])
def test_condense_keeps_runs_with_equal_directory_names(calls):
    write_run("a", 1, [1], root="one")
    write_run("a", 1, [2], root="two", changed={"gamma": 0.5})
    for roots in calls:
        main(["condense", *roots, "--out", "small"])
    assert sorted(run_to_csv("table", "small").train) == [1, 2]
    assert len(pd.read_csv("small/summary.csv")) == 2


def test_condense_keeps_episodes_that_share_a_step():
    write_run("a", 1, [1, 1, 7, 3], steps=[32, 32, 32, 64], algorithm="DQN")
    main(["condense", "runs", "--out", "small"])
    for root in "runs", "small":
        assert load_groups(root)[0].runs[0].curves[EPISODE_RETURN_TAG].tolist() == [1, 1, 7, 3]
