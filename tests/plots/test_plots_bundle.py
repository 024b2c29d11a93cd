"""The zip to hand in, and what plots needs from the rest of the project."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from support.fake_runs import (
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
from torch.utils.tensorboard import SummaryWriter

from plots import project
from plots.__main__ import main
from plots.project import ROOT
from plots.report import bundle
from plots.tags import EPISODE_RETURN_TAG


def test_bundle_holds_code_and_logs_within_size_limit(monkeypatch):
    directory = train_quickly("--exp-name", "q2_dqn_1", "--keep-checkpoint")
    main(["bundle", "runs"])
    names = zipfile.ZipFile("submit.zip").namelist()
    assert {"README.md", "dqn_atari.py", "plots/report/template.typ", "benchmark/sweep.sh"} <= set(names)
    assert "LICENSE" in names and b"\ntyro>=" in zipfile.ZipFile("submit.zip").read("requirements.txt")
    assert any(name.startswith("data/q2_dqn_1_") and "tfevents" in name for name in names)
    assert not [name for name in names if name.endswith((".pt", ".mp4"))]
    (directory / "evaluation-0.json").write_text(json.dumps({"returns": os.urandom(300_000).hex()}))
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 300_000)
    with pytest.raises(SystemExit, match=r"The largest are q2_dqn \(0.[34] MB\)"):
        main(["bundle", "runs", "--out", "large.zip"])
    assert not Path("large.zip").exists()


def list_zip_names(path):
    return set(zipfile.ZipFile(path).namelist())


def test_bundle_excludes_stray_files_and_lists_contents(monkeypatch, capsys):
    write_run("q1", 1, [1, 2])
    main(["bundle", "runs", "--out", "clean.zip"])
    zipfile.ZipFile("clean.zip").extractall("project")
    monkeypatch.setattr(project, "ROOT", Path("project").resolve())
    for directory in "project", "project/plots", "project/benchmark", *Path("runs").iterdir():
        for name in "creds.json", "private.py", "note.txt", "login.sh":
            Path(directory, name).write_text("{}")
    write_run("q2_dqn", 1, [1], changed={"total_timesteps": 1000, "learning_starts": 900})
    capsys.readouterr()
    main(["bundle", "runs"])
    assert list_zip_names("submit.zip") == list_zip_names("clean.zip")
    printed = capsys.readouterr()
    lines = [line.split("/: ") for line in printed.out.splitlines()[:-1]]
    listed = {f"{directory}/{file}".removeprefix("./") for directory, files in lines for file in files.split(", ")}
    assert listed == list_zip_names("submit.zip") and "Excluded 1 smoke runs" in printed.err
    modules = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert {name for name in listed if re.fullmatch(r"\w+\.py", name)} == {f"{name}.py" for name in modules}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("offpolicy_tools/**/*.py")} <= listed
    assert {"benchmark/sweep/slurm.py", "benchmark/sweep/scripts.py", "plots/project.py"} <= listed


@pytest.mark.parametrize("source", ["runs", "condensed"])
def test_bundle_includes_every_code_version(source):
    directory = write_run("a", 1, [1], env="maze:Maze-v0", code=make_code_versions(aaa=0, bbb=5))
    for name in "script.py", "environment/maze.py", "code-bbb/script.py", "code-bbb/environment/maze.py":
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    main(["condense", "runs", "--out", "condensed"])
    main(["bundle", source])
    archive = zipfile.ZipFile("submit.zip")
    assert {name: archive.read(name).decode() for name in archive.namelist() if name.startswith("as_run")} == {
        "as_run/aaa/s.py": "script.py",
        "as_run/aaa/maze.py": "environment/maze.py",
        "as_run/bbb/s.py": "code-bbb/script.py",
        "as_run/bbb/maze.py": "code-bbb/environment/maze.py",
    }


def test_bundle_write_is_atomic():
    write_run("a", 1, [1])
    Path("submit.zip").write_bytes(b"the earlier zip")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as when the disk fills
    try:
        with pytest.raises(SystemExit, match="File too large"):
            main(["bundle", "runs"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("submit.zip").read_bytes() == b"the earlier zip" and sorted(os.listdir()) == ["runs", "submit.zip"]


def test_bundled_plots_need_no_benchmark_torch_or_typst():
    write_run("q1", 1, [1, 2])
    main(["bundle", "runs"])
    zipfile.ZipFile("submit.zip").extractall("handed in")
    shutil.rmtree("handed in/benchmark")
    program = """
import sys
sys.modules.update(typst=None, benchmark=None)
from plots.__main__ import main
main(["table", "data", "--out", "table.csv"])
main(["curves", "data", "--out", "curves.png"])
assert "torch" not in sys.modules
main(["report", "data"])
"""
    process = subprocess.run([sys.executable, "-c", program], cwd="handed in", capture_output=True, text=True)
    assert process.stderr.endswith("Error: the report needs typst. Run `pip install typst`, and build again.\n")
    assert pd.read_csv("handed in/table.csv").train.tolist() == [1.5] and Path("handed in/curves.png").exists()


def run_readme_commands(archive_path):
    zipfile.ZipFile(archive_path).extractall("unzipped copy")
    commands = "".join(re.findall(r"```sh\n(.*?)```", Path("unzipped copy/README.md").read_text(), re.DOTALL))
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", commands], cwd="unzipped copy", env=variables, check=True)


def test_readme_commands_reproduce_runs_and_figures(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    entry_point = "gymnasium.envs.classic_control:CartPoleEnv"
    write_file("pole.py", f"import gymnasium\ngymnasium.register('Pole-v0', '{entry_point}', max_episode_steps=30)\n")
    flags = ["--env-id", "pole:Pole-v0", "--runs-dir", Path("runs").resolve()]
    train_quickly(*flags, "--exp-name", "q3_hparam1 $(false)", "--n-step", "3")
    extend_run(train_quickly(*flags, "--exp-name", "q3_hparam2", "--seed", "4", "--keep-checkpoint"), 350)
    main(["bundle", "runs"])
    archive = zipfile.ZipFile("submit.zip")
    assert not [name for name in archive.namelist() if str(Path.cwd()).encode() in archive.read(name)]
    run_readme_commands("submit.zip")
    expected = run_to_csv("curves", "runs", "--tag", EPISODE_RETURN_TAG)
    for directory in "data", "runs":
        actual = run_to_csv("curves", f"unzipped copy/{directory}", "--tag", EPISODE_RETURN_TAG)
        pd.testing.assert_frame_equal(actual, expected)
    assert Path("unzipped copy/report/q3.png").read_bytes() == Path("unzipped copy/reproduced/q3.png").read_bytes()


def test_bundle_removes_local_paths_from_events_and_config():
    changed = {
        "runs_dir": "/private/runs",
        "init_from": "/private/a/best_model.pt",
        "env_kwargs": {"xml": "/private/x"},
    }
    directory = write_run("a", 1, [1, 2], changed=changed, algorithm="DQN")
    with SummaryWriter(directory) as writer:
        writer.add_text("hyperparameters", "|runs_dir|/private/runs|")
    main(["bundle", "runs"])
    archive = zipfile.ZipFile("submit.zip")
    assert not [name for name in archive.namelist() if b"/private" in archive.read(name) or name.endswith(".host")]
    archive.extractall("unzipped")
    assert run_to_csv("table", "unzipped/data").train.tolist() == [1.5]


def test_bundle_preserves_grouping_of_external_logs():
    for seed in 1, 2:
        write_file(f"logs/dqn/CartPole-v1_{seed}/0.monitor.csv", f"r,l,t\n{seed},10,1\n")
        write_events(f"logs/Hopper-v5/SAC_{seed}", {EPISODE_RETURN_TAG: [(10, seed)]})
    main(["bundle", "logs"])
    run_readme_commands("submit.zip")
    pd.testing.assert_frame_equal(run_to_csv("table", "unzipped copy/data"), run_to_csv("table", "logs"))
    assert Path("unzipped copy/report/curves.png").exists()
