"""CSV logs, as their programs write them and as spreadsheets save them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.fake_runs import (
    run_to_csv,
    write_file,
    write_run,
)

from plots.__main__ import main
from plots.tags import EVAL_RETURN_TAG, Q_BIAS_TAG

# Each has a mean return of 10.5 at step 10, and of 20.5 at step 40.
LOGS = {
    "monitor.csv": '#{"t_start": 0.0, "env_id": "CartPole-v1"}\nr,l,t\n10.5,10,0.1\n30.5,30,0.2\n',
    "progress.csv": "train/loss,time/total_timesteps,rollout/ep_rew_mean\n,10,10.5\n7,20,\n8,40,20.5\n",
    "tensorboard.csv": "Wall time,Step,Value\n1.0,10,10.5\n2.0,40,20.5\n",
    "wandb.csv": '"Step","a - return","a - return__MIN"\n"10","10.5","1"\n"40","20.5","2"\n',
}
SAVE_VARIANTS = {
    "as written": lambda text: text,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "in Germany": lambda text: text.replace(",", ";").replace(".", ","),
    "with tabs": lambda text: text.replace(",", "\t"),
    "with a title": lambda text: f"My runs, by step\n\n{text}",
    "with empty cells": lambda text: text.replace("\n", ",\n,,\n"),
    "with spaces": lambda text: text.replace(",", ", "),
    "in capitals": str.upper,
}


def read_curve_points(*argv):
    return run_to_csv("curves", *argv)[["step", "mean"]].to_numpy().tolist()


@pytest.mark.parametrize("variant", SAVE_VARIANTS)
@pytest.mark.parametrize("name", LOGS)
def test_csv_variants_give_equal_results(name, variant):
    write_file(name, SAVE_VARIANTS[variant](LOGS[name]))
    assert read_curve_points(name) == [[10, 10.5], [40, 20.5]]
    assert run_to_csv("table", name).train.tolist() == [20.5]


@pytest.mark.parametrize("name", LOGS)
def test_named_csv_overrides_event_files(name):
    directory = write_run("a", 1, [99])
    assert read_curve_points(write_file(f"{directory}/{name}", LOGS[name])) == [[10, 10.5], [40, 20.5]]
    assert read_curve_points(str(directory)) == [[10, 99]]


@pytest.mark.parametrize("name", LOGS)
def test_csv_log_is_compared_with_native_runs(name):
    write_run("local", 1, [1, 2, 3, 6], env="CartPole-v1")
    write_file(name, LOGS[name])
    assert sorted(run_to_csv("curves", "runs", name).groupby("name")["mean"].last()) == [6, 20.5]
    assert run_to_csv("table", "runs", name, "--baseline", "local").train_diff.dropna().tolist() == [17.5]
    main(["curves", "runs", name, "--out", "one.svg"])
    assert Path("one.svg").read_text().count('id="axes_') == 1


def test_monitor_directories_are_grouped_by_seed():
    for seed in 1, 2:
        write_file(f"external/sac_{seed}/monitor.csv", f'"#{{""env_id"": ""Hopper-v5""}}",,\nr,l,t\n{seed},10,0.1\n')
    assert run_to_csv("curves", "external")[["env", "name", "mean", "n"]].to_numpy().tolist() == [
        ["Hopper-v5", "sac", 1.5, 2]
    ]


def test_wandb_export_has_run_per_column():
    header = ",".join(f"Hopper-v5__td3__{seed}__9 - {tag}" for seed in (1, 2) for tag in ("_step", EVAL_RETURN_TAG))
    write_file("export.csv", f"Step,global_step,{header}\n0,500,0,1,0,3\n1,900,1,5,1,7\n")
    table = run_to_csv("curves", "export.csv")
    assert table[["name", "step", "mean", "n"]].to_numpy().tolist() == [["td3", 500, 2, 2], ["td3", 900, 6, 2]]


def test_tensorboard_export_takes_tag_from_name_or_option():
    write_run("local", 1, [1])
    assert len(read_curve_points("runs", write_file("any.csv", LOGS["tensorboard.csv"]), "--tag", Q_BIAS_TAG)) == 3
    (row,) = run_to_csv("table", write_file("run-td3-tag-eval_mean_return.csv", LOGS["tensorboard.csv"])).to_dict(
        "records"
    )
    assert (row["name"], row["eval"]) == ("td3", 20.5) and np.isnan(row["train"])


@pytest.mark.parametrize("variant", SAVE_VARIANTS)
def test_condensed_curves_survive_spreadsheet_round_trip(variant):
    write_run("a", 1, np.arange(150) + 0.5)
    main(["condense", "runs", "--out", "small"])
    (path,) = Path("small").glob("*/curves.csv")
    write_file(path, SAVE_VARIANTS[variant](path.read_text()))
    pd.testing.assert_frame_equal(
        run_to_csv("table", str(path), "--goal", "60"), run_to_csv("table", "runs", "--goal", "60")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names a column of steps"),
        ("Step,Value\n", "no rows under its header"),
        ("Step,Note\n1,good\n", "no column of values"),
        ("Step,Value\n1,2\n2,#DIV/0!\n", "line 3 has '#DIV/0!' under Value"),
        ('Step,Value\n1,"1,234"\n', "line 2 has '1,234' under Value"),
        ("Step;Value\n1;2,5\n2;1.234\n", "line 3 has '1.234' under Value"),
        ("Step;Value\n5.000;2\n", "line 2 has '5.000' under Step"),
        ("Step,Value\n1,2,5\n", "line 2 has more cells"),
        ("Step,Value\n1,2\n,3\n", "line 3 has '' under Step"),
        ("Step,Value,Value\n1,2,3\n", "two columns are called Value"),
        ("Wall time,Step,Value\n1,1,2\nTotal,1,2\n", "line 3 is a spreadsheet's Total"),
        ("Step,Value\n1,2\n2,3\n1,4\n", "start again at line 4"),
        ("r,l,t\n1,,2\n", "line 2 has '' under l"),
    ],
)
def test_ambiguous_csv_error_names_line(text, message):
    with pytest.raises(SystemExit, match=message):
        read_curve_points(write_file("log.csv", text))


def test_missing_value_is_skipped_with_warning(capsys):
    assert read_curve_points(write_file("log.csv", "Step,Value\n1,NaN\n2,5\n")) == [[2, 5]]
    assert "no finite value on 1 lines, from line 2" in capsys.readouterr().err


def test_output_never_overwrites_input():
    with pytest.raises(SystemExit, match="is one of the inputs"):
        read_curve_points(write_file("out.csv", LOGS["tensorboard.csv"]))
    assert Path("out.csv").read_text() == LOGS["tensorboard.csv"]
