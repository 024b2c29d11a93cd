"""Run a training script as a user does, and observe it through its run directory and the operating system."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import psutil

from plots.readers.events import find_event_files, iterate_records, iterate_scalars

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.1


class LoggedPoint(NamedTuple):
    step: int
    value: float
    wall_time: float


def build_script_command(script: str, flags: str) -> list[str]:
    return [sys.executable, str(ROOT / script), *flags.split()]


def check_compiled(cache_directory: Path) -> None:
    """A script that cannot compile falls back to eager mode, which must not be timed as if it were the default."""
    if not any(path.suffix in (".so", ".cubin") for path in cache_directory.rglob("*")):
        raise RuntimeError("torch.compile produced no kernel, so the script ran eagerly. Run it alone to see why.")


class BenchmarkProcess:
    """A process whose run, if it makes one, is in `directory`/runs. Leaving the context kills it."""

    def __init__(self, command: list[str], directory: Path, cache_directory: Path | None = None) -> None:
        self.directory = directory
        self.points: dict[str, list[LoggedPoint]] = defaultdict(list)  # what this process logged, by tag
        self.file_offsets = {path: path.stat().st_size for path in self.find_event_files()}
        self.exit_status: int | None = None
        self.peak_megabytes = 0.0
        self.launch_time = time.time()
        self.cpu_samples = [(self.launch_time, 0.0)]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        if cache_directory:
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(cache_directory)
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, suffix=".log", delete=False) as log:
            self.log_path = Path(log.name)
            self.process = subprocess.Popen(command, cwd=directory, env=variables, stdout=log, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)

    @property
    def run_directory(self) -> Path:
        return next(self.directory.glob("runs/*__*"))

    @property
    def logged_steps(self) -> int:
        return max((points[-1].step for points in self.points.values() if points), default=0)

    def find_event_files(self) -> list[Path]:
        return [path for run in self.directory.glob("runs/*__*") for path in find_event_files(run)]

    def read_new_events(self) -> None:
        for path in self.find_event_files():
            with path.open("rb") as file:
                file.seek(self.file_offsets.setdefault(path, 0))
                for event, record in iterate_records(file.read()):
                    self.file_offsets[path] += len(record)
                    for tag, value in iterate_scalars(event):
                        self.points[tag].append(LoggedPoint(event.step, value, event.wall_time))

    def poll(self) -> bool:
        """Sample its CPU time and read its new events. Return whether it is still running."""
        if self.exit_status is None:
            pid, status, usage = os.wait4(self.process.pid, os.WNOHANG)
            if pid:
                self.exit_status = self.process.returncode = os.waitstatus_to_exitcode(status)
                self.cpu_samples.append((time.time(), usage.ru_utime + usage.ru_stime))
            else:
                # Not ru_maxrss, which starts at the size of the parent process.
                if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text()):
                    self.peak_megabytes = int(peak[1]) / 1024
                with suppress(psutil.ZombieProcess):  # The first four times include children, such as a compiler.
                    self.cpu_samples.append((time.time(), sum(psutil.Process(self.process.pid).cpu_times()[:4])))
            self.read_new_events()
        return self.exit_status is None

    def get_cpu_seconds(self, wall_time: float) -> float:
        """Its CPU time at an event's timestamp, however late that event was flushed."""
        wall_times, cpu_seconds = zip(*self.cpu_samples, strict=True)
        return float(np.interp(wall_time, wall_times, cpu_seconds))

    def check_status(self) -> None:
        if self.exit_status:
            raise RuntimeError(f"{self.process.args!r} exited with {self.exit_status}:\n{self.log_path.read_text()}")

    def wait_until(self, predicate: Callable[[], bool]) -> None:
        """Or until it exits."""
        while self.poll() and not predicate():
            time.sleep(POLL_SECONDS)
        self.check_status()

    def wait(self) -> None:
        self.wait_until(lambda: False)

    def stop(self, signal_number: int) -> None:
        if self.poll():
            os.kill(self.process.pid, signal_number)
        while self.poll():
            time.sleep(POLL_SECONDS)


def measure_checkpoint(script: str, flags: str, steps: int, directory: Path) -> tuple[float, float]:
    """Fill a replay buffer of `steps` without updates. Return the seconds from SIGTERM to a checkpoint, and peak MB."""
    length = 2 * steps + 100_000  # It must not finish before its events are flushed.
    flags += f" --buffer-size {steps} --total-timesteps {length} --learning-starts {length} --checkpoint-frequency 0"
    command = build_script_command(script, f"{flags} --eval-frequency 0 --no-compile --no-cuda")
    with BenchmarkProcess(command, directory) as process:
        process.wait_until(lambda: process.logged_steps >= steps)
        signal_time = time.time()
        process.stop(signal.SIGTERM)
    if process.exit_status != 128 + signal.SIGTERM:
        raise RuntimeError(f"{script} did not stop on SIGTERM:\n{process.log_path.read_text()}")
    return (process.run_directory / "checkpoint.pt").stat().st_mtime - signal_time, process.peak_megabytes
