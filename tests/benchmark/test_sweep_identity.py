"""A stored run counts for a sweep only if the very same code made it."""

import hashlib
import json
import zipfile
from pathlib import Path

import pytest
from support.fake_runs import (
    run_to_csv,
    write_file,
    write_run,
)
from support.sweeps import (
    QUICK_FLAGS,
    STUB_SCRIPT,
    extend_run,
    plan_commands,
    run_sweep,
    train_quickly,
)

import dqn_lunar
from benchmark.sweep.jobs import Job
from plots.__main__ import main
from plots.project import ROOT

MAZE = """import gymnasium as gym
gym.register("Maze-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=20)
"""


def plan_script(script, *argv):
    return plan_commands("run", str(script), "--seeds", "1", *argv, "--", *QUICK_FLAGS, "--exp-name", "local")


def test_edited_environment_is_separate_configuration(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    options, versions = ["--env-ids", "my_maze:Maze-v0"], [MAZE, f"{MAZE}# edited\n"]
    for version in versions:
        Path("my_maze.py").write_text(version)
        (argv,) = plan_script("dqn_lunar.py", *options)
        assert "--resume" not in argv
        dqn_lunar.train(dqn_lunar.parse_args(argv))
        assert not plan_script("dqn_lunar.py", *options)
    table = run_to_csv("table", "runs")
    assert table.n.tolist() == [1, 1] and table.name.str.fullmatch(r"local \[environment \w{6}\]").all()
    main(["bundle", "runs"])
    archive = zipfile.ZipFile("submit.zip")
    assert sorted(archive.read(name).decode() for name in archive.namelist() if "my_maze" in name) == versions


def test_run_resumed_by_edited_code_matches_neither_version():
    (argv,) = plan_script("dqn_lunar.py")
    directory = train_quickly(*argv, "--keep-checkpoint")
    (directory / "result.json").unlink()
    assert plan_script("dqn_lunar.py") == [[*argv, "--resume", str(directory)]]
    edited_script = write_file("edited/dqn_lunar.py", (ROOT / "dqn_lunar.py").read_text() + "# edited\n")
    extend_run(directory, 300, script=edited_script)
    assert plan_script("dqn_lunar.py") == plan_script(edited_script) == [argv]
    assert run_to_csv("table", "runs").name.tolist() == ["local [code edited at step 304]"]  # 8 environments


def write_finished_stub_run(script, seed, root="runs"):
    args = {"exp_name": script.stem, "seed": seed, "env_id": "CartPole-v1", "total_timesteps": 10}
    config = {"script_hash": hashlib.sha256(script.read_bytes()).hexdigest(), "planned_steps": 10, "args": args}
    write_file(f"{root}/{seed}/config.json", json.dumps(config))
    write_file(f"{root}/{seed}/result.json", '{"steps": 10}')


@pytest.mark.parametrize(
    ("flags_name", "sources_name"),
    [("FREE_FLAGS", "unrelated"), ("FREE_FLAGS", "sources"), ("RUNTIME_FLAGS", "collect_source_files")],
)
def test_scripts_of_every_format_are_recognized(flags_name, sources_name):
    script = Path("copy.py")
    script.write_text(STUB_SCRIPT.replace("RUNTIME_FLAGS", flags_name).replace("collect_source_files", sources_name))
    write_finished_stub_run(script, 1)
    assert [argv[2] for argv in plan_commands("run", "copy.py", "--seeds", "1 2")] == ["2"]


def test_foreign_script_is_rejected_without_import():
    write_file("foreign.py", "open('imported', 'w')\nRUNTIME_FLAGS = set()\n")
    status, _, errors = run_sweep("run", "foreign.py")
    assert status == 1
    assert "Start from a copy" in errors
    assert not Path("imported").exists()


def test_dry_run_reads_each_config_a_constant_number_of_times(monkeypatch):
    script = Path(write_file("stub.py", STUB_SCRIPT))
    read_paths = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path))
    read_counts = []
    for run_count in 3, 30:
        for seed in range(run_count):
            write_finished_stub_run(script, seed, root=run_count)
        read_paths.clear()
        seeds = " ".join(map(str, range(run_count)))
        assert not plan_commands("run", "stub.py", "--seeds", seeds, "--runs-dir", str(run_count))
        read_counts.append(sum(path.name == "config.json" for path in read_paths))
    assert read_counts[1] == 10 * read_counts[0] > 0


@pytest.mark.parametrize(
    ("changes", "is_needed"),
    [
        ({}, False),
        ({"model": "model.pt", "is_training_env": True}, False),
        ({"steps": 5}, True),
        ({"model": "best_model.pt"}, True),
        ({"is_training_env": False}, True),
        ({"eval_epsilon": 0.5}, True),
        ({"eval_episodes": 3}, True),
    ],
)
def test_only_final_model_evaluation_satisfies_job(changes, is_needed):
    directory = write_run("a", 1, [1])
    (directory / "model.pt").touch()
    evaluation = {"steps": 10, "eval_episodes": 1000, "eval_epsilon": 0.0} | changes
    (directory / "evaluation-1.json").write_text(json.dumps(evaluation))
    job = Job(ROOT / "dqn_lunar.py", "a", "1", "runs", evaluation_episodes=1000)
    assert job.needs_evaluation(directory) == is_needed
