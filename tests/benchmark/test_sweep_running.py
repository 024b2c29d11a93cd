"""How a sweep starts, skips, stops and resumes its runs."""

import os
import shutil
import signal
from pathlib import Path

import psutil
from support.sweeps import (
    QUICK_FLAGS,
    launch_sweep,
    plan_commands,
    wait_for_event_files,
)

import dqn_lunar
from benchmark.sweep.jobs import Job
from benchmark.sweep.runner import JobPool
from plots.project import ROOT

LONG_SWEEP = ["run", "dqn_lunar.py", "--seeds", "1", "--", *QUICK_FLAGS, "--total-timesteps", "2000"]


def test_pool_respects_memory_cores_and_dependencies():
    def make_job(script, name, best_of=""):
        return Job(ROOT / script, name, "1", "runs", best_of=best_of)

    atari, q4, q5 = (
        make_job("dqn_atari.py", "q1"),
        make_job("dqn_lunar.py", "q4_x"),
        make_job("dqn_lunar.py", "q5", "q4_"),
    )
    pool = JobPool([q4, q5], max_parallel_jobs=2)
    pool.running, pool.available_gigabytes = {1: atari}, atari.estimate_gigabytes() + 1
    assert [pool.can_start(each) for each in (atari, q4, q5)] == [False, True, False]
    pool.waiting.remove(q4)
    assert pool.can_start(q5)
    pool.running[2] = make_job("dqn_lunar.py", "other")
    assert not pool.can_start(q5)


def test_sweep_skips_finished_runs_and_isolates_failures():
    script = Path(shutil.copy(ROOT / "dqn_lunar.py", "my dqn.py"))
    argv = ["run", str(script), "--seeds", "1", "--runs-dir", "my runs", "--env-ids"]
    process = launch_sweep(*argv, "Nope-v0 CartPole-v1", "--jobs", "1", "--", *QUICK_FLAGS)
    out, errors = process.communicate()
    assert process.returncode == 1 and "[1 done, 1 failed, 0 left]" in out
    assert "Nope" in Path(errors.split("Its log: ")[1].strip()).read_text().rpartition("Error: ")[2]
    assert (
        len(plan_commands(*argv, "CartPole-v1", "--vary", "tau 1 1.0", "--", *QUICK_FLAGS, "--exp-name", "my dqn")) == 0
    )
    assert len(plan_commands(*argv, "CartPole-v1", "--", *QUICK_FLAGS, "--gamma", "0.5")) == 1
    script.write_text(script.read_text() + "# edited\n")
    assert len(plan_commands(*argv, "CartPole-v1", "--", *QUICK_FLAGS)) == 1


def test_stopped_sweep_checkpoints_and_resumes():
    process = launch_sweep(*LONG_SWEEP)
    wait_for_event_files(process, 1)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert list(Path("runs").glob("*__*/checkpoint.pt"))

    process = launch_sweep(*LONG_SWEEP)
    assert "resuming" in process.stdout.readline()
    (run,) = [child for child in psutil.Process(process.pid).children() if child.status() != psutil.STATUS_ZOMBIE]
    wait_for_event_files(process, 2)
    run.terminate()
    out, errors = process.communicate()
    assert process.returncode == 143 and "0 failed, 1 stopped, 0 left] stopped" in out and "Failed" not in errors

    (argv,) = plan_commands(*LONG_SWEEP)
    directory = dqn_lunar.train(dqn_lunar.parse_args(argv))
    assert list(Path("runs").glob("*__*/result.json")) == [directory / "result.json"] and not plan_commands(*LONG_SWEEP)
