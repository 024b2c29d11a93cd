"""What a sweep asks of Slurm. tests/slurm.sh runs it on a real one."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest
from support.fake_runs import (
    write_file,
)
from support.sweeps import (
    QUICK_FLAGS,
    launch_sweep,
    run_sweep,
    write_program,
)

from benchmark.sweep import resources
from benchmark.sweep.jobs import Job
from plots.project import ROOT


def plan_sbatch_command(*argv):
    status, out, errors = run_sweep("--slurm", "--dry-run", *argv)
    assert status == 0, errors
    return shlex.split(out.splitlines()[0])


@pytest.mark.parametrize(
    ("script", "env", "step_bytes", "memory"),
    [
        ("td3_continuous.py", "Humanoid-v5", 4 * (2 * 348 + 17 + 4), "5G"),
        ("dqn_lunar.py", "FrozenLake-v1", 4 * (2 * 16 + 1 + 4), "2G"),
        ("dqn_atari.py", "ALE/Pong-v5", 56 * 56 + 30, "5G"),
    ],
)
def test_memory_request_covers_full_buffer(script, env, step_bytes, memory):
    flags = ["--env-id", env, "--total-timesteps", "1e5", "--buffer-size", "1e6"]
    assert Job(ROOT / script, "a", "1", "runs", flags).step_bytes == step_bytes
    assert f"--mem={memory}" in plan_sbatch_command("run", script, "--", *flags)


def test_unknown_memory_requires_option():
    argv = ["run", "dqn_lunar.py", "--env-ids", "only_on_the_nodes:Robot-v0"]
    status, _, errors = run_sweep("--slurm", "--dry-run", *argv)
    assert status and "name the memory" in errors
    assert [option for option in plan_sbatch_command(*argv, "--sbatch", "--mem=3G") if "--mem" in option] == [
        "--mem=3G"
    ]


def test_help_example_requests_gpu(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    example = re.search(r'as in "(--.*gpu.*)"', run_sweep("--help")[1])[1]
    assert "--gpus=1" in plan_sbatch_command("q2", "--sbatch", example)


@pytest.mark.parametrize(
    ("array", "job"), [({}, "7"), ({"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}, "5_2")]
)
def test_time_limit_signal_requeues_job(array, job):
    write_program(Path("scontrol"), 'echo "$@" > asked')
    path = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
    process = launch_sweep("run", "dqn_lunar.py", "--seeds", "1", PATH=path, SLURM_JOB_ID="7", **array)
    assert "started" in process.stdout.readline()
    process.send_signal(signal.SIGUSR1)
    process.communicate()
    assert (process.returncode, Path("asked").read_text()) == (128 + signal.SIGUSR1, f"requeue {job}\n")


@pytest.mark.parametrize(
    ("option", "has_default"), [("--mem-bind=local", True), ("--mem-per-cpu=1G", False), ("--mem 1G", False)]
)
def test_only_size_option_replaces_memory_request(option, has_default):
    assert ("--mem=2G" in plan_sbatch_command("q2", "--seeds", "1", "--sbatch", option)) == has_default


def test_batch_script_runs_its_task():
    write_program(Path("sbatch"), "SLURM_ARRAY_TASK_ID=1 sh >&2 && echo 7")
    path = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
    process = launch_sweep("run", "dqn_lunar.py", "--slurm", "--", *QUICK_FLAGS, PATH=path)
    assert "Submitted 3 runs as job array 7" in process.communicate()[0]
    assert [path.parent.name.split("__")[2] for path in Path("runs").glob("*/result.json")] == ["2"]


def test_resources_respect_cgroup_and_slurm_limits(monkeypatch):
    monkeypatch.setattr(resources, "CGROUP_DIRECTORY", Path.cwd())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write_file("memory.max", "1000000\n")
    write_file("cpu.max", "400000 100000\n")
    assert (resources.get_available_gigabytes(), resources.get_cpu_count()) == (0.001, 4)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert resources.get_cpu_count() == 3
