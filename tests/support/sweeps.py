"""Run benchmark/sweep.sh, and short real runs. SWEEP_BASH names another bash, such as 3.2."""

import contextlib
import io
import os
import shlex
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest import mock

from benchmark.sweep import scripts, tuning
from plots.project import ROOT

with mock.patch.object(sys, "path", sys.path.copy()):  # As a program, it replaces sys.path[0].
    from benchmark.sweep.__main__ import main

BASH = os.environ.get("SWEEP_BASH", "bash")
QUICK_FLAGS = shlex.split(
    "--total-timesteps 300 --learning-starts 40 --buffer-size 110 --batch-size 8 --hidden-sizes 8 "
    "--eval-frequency 200 --eval-episodes 1 --checkpoint-frequency 70 --no-compile --no-cuda"
)
# The interface that a sweep needs of a script, without torch.
STUB_SCRIPT = """
import dataclasses
import tyro

RUNTIME_FLAGS = {"runs_dir", "env_threads"}

@dataclasses.dataclass
class Args:
    exp_name: str = "stub"
    seed: int = 1
    runs_dir: str = "runs"
    env_id: str = "CartPole-v1"
    total_timesteps: int = 10
    env_threads: int = 0

def parse_args(argv):
    return tyro.cli(Args, args=argv)

def collect_source_files(args):
    return {"script.py": b""}
"""


def launch_sweep(*argv, python=sys.executable, **variables):
    return subprocess.Popen(
        [BASH, ROOT / "benchmark/sweep.sh", *argv],
        env=os.environ | {"PYTHON": str(python)} | variables,
        process_group=0,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@cache
def read_sweep_entries():
    """What sweep.sh sends to Python."""
    with tempfile.TemporaryDirectory() as directory:
        echo = write_program(Path(directory, "python"), '[ "$1" = -c ] || cat')
        return launch_sweep(python=echo).communicate()[0].encode()


def run_sweep(*argv):
    """The exit status, output and errors. The Python half runs in this process, which has already imported torch."""
    tuning.select_best_configuration.cache_clear()
    with (
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(read_sweep_entries()))),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            status = main(list(argv))
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        return 1, output.getvalue(), errors.getvalue() + status
    return status, output.getvalue(), errors.getvalue()


def plan_commands(*argv):
    """The script arguments of each command in a dry run."""
    status, output, errors = run_sweep("--dry-run", *argv)
    assert status == 0, errors
    assert "will fail" not in errors, errors
    return [shlex.split(line)[2:] for line in output.splitlines()]


def wait_for_event_files(process, count):
    while process.poll() is None and len(list(Path("runs").glob("*__*/events*"))) < count:
        time.sleep(0.02)


def train_quickly(*argv, script=ROOT / "dqn_lunar.py"):
    module = scripts.import_script(Path(script).resolve())
    return module.train(module.parse_args([*QUICK_FLAGS, *map(str, argv)]))


def extend_run(directory, total_steps, script=ROOT / "dqn_lunar.py"):
    return train_quickly("--resume", directory, "--total-timesteps", total_steps, script=script)
