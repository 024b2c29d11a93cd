"""Stress tests of resume and memory. Linux only.

python benchmark/performance/stress.py kills     # SIGKILL at random moments; each run must end bit-identical
python benchmark/performance/stress.py memory    # memory over ten evaluations, with video on
python benchmark/performance/stress.py atari     # time and memory to save and load a full Atari replay buffer
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

sys.path[0] = str(Path(__file__).resolve().parents[2])

from benchmark.performance.process import (
    POLL_SECONDS,
    BenchmarkProcess,
    build_script_command,
    check_compiled,
    measure_checkpoint,
)
from plots.readers.events import read_events
from plots.tags import EVAL_RETURN_TAG, SPEED_TAG


class Workload(NamedTuple):
    flags: str
    steps: int
    checkpoint_frequency: int  # so frequent that many kills interrupt a write


COMMON_FLAGS = "--learning-starts 100 --batch-size 16 --eval-episodes 1"
DQN_FLAGS = "--double-q --dueling --n-step 3"
CONTINUOUS_FLAGS = "--buffer-size 500 --env-id Hopper-v5 --actor-hidden-sizes 32 --critic-hidden-sizes 32"
WORKLOADS = {
    "dqn_lunar.py": Workload(f"{DQN_FLAGS} --buffer-size 500 --hidden-sizes 32", 12_000, 50),
    "dqn_atari.py": Workload(f"{DQN_FLAGS} --buffer-size 1000 --train-frequency 8", 3_000, 40),
    "ddpg_continuous.py": Workload(CONTINUOUS_FLAGS, 6_000, 50),
    "td3_continuous.py": Workload(CONTINUOUS_FLAGS, 6_000, 50),
    "td7_continuous.py": Workload(f"{CONTINUOUS_FLAGS} --embedding-size 32", 4_000, 50),
    "sac_continuous.py": Workload(CONTINUOUS_FLAGS, 4_000, 50),
}


def read_run_fingerprint(run_directory: Path) -> tuple[Any, ...]:
    state = torch.load(run_directory / "model.pt", weights_only=True)["state"]
    leaves = torch.utils._pytree.tree_leaves(state)
    curves = {tag: list(curve.items()) for tag, curve in read_events(run_directory).curves.items() if tag != SPEED_TAG}
    return curves, [leaf.numpy().tobytes() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def kill_at_random_time(process: BenchmarkProcess, rng: random.Random) -> None:
    known_file_count = len(process.file_offsets)
    process.wait_until(
        lambda: len(process.file_offsets) > known_file_count and (process.run_directory / "checkpoint.pt").exists()
    )
    if rng.random() < 0.8:  # Most kills wait for training, or they would all interrupt the compiler.
        process.wait_until(lambda: any(tag.startswith("losses/") for tag in process.points))
    time.sleep(rng.uniform(0, 0.4))
    process.stop(signal.SIGKILL)


def kill_and_resume(script: str, flags: str, max_kills: int, rng: random.Random, directory: Path) -> tuple[Path, int]:
    """A finished run that was killed up to `max_kills` times, and the number of kills."""
    for kill_count in range(max_kills + 1):
        with BenchmarkProcess(build_script_command(script, flags), directory, directory.parent / "cache") as process:
            if kill_count < max_kills:
                kill_at_random_time(process, rng)
            else:
                process.wait()
        if (process.run_directory / "result.json").exists():
            break
        flags = f"--resume {process.run_directory.relative_to(directory)}"
    return process.run_directory, kill_count


def run_kill_test(scripts: list[str], total_kills: int) -> None:
    rng = random.Random(0)
    kills_per_script = max(1, total_kills // len(scripts))
    for script in scripts:
        workload = WORKLOADS[script]
        remaining_kills, seed = kills_per_script, 0
        while remaining_kills:
            seed += 1
            mode = "--compile" if seed % 2 else "--no-compile"
            flags = f"{COMMON_FLAGS} {workload.flags} --seed {seed} {mode}"
            flags += f" --total-timesteps {workload.steps} --eval-frequency {workload.steps // 3}"
            max_kills = min(remaining_kills, kills_per_script // 2 + 1)  # so that both modes get some
            with tempfile.TemporaryDirectory() as directory:
                reference_run, _ = kill_and_resume(script, flags, 0, rng, Path(directory, "reference"))
                if mode == "--compile":
                    check_compiled(Path(directory, "cache"))
                flags += f" --checkpoint-frequency {workload.checkpoint_frequency}"
                killed_run, kill_count = kill_and_resume(script, flags, max_kills, rng, Path(directory, "killed"))
                if read_run_fingerprint(killed_run) != read_run_fingerprint(reference_run):
                    raise SystemExit(f"{script} {flags}: DIFFERENT after {kill_count} kills")
            remaining_kills -= kill_count
            print(f"{script} {mode}: bit-identical after {kill_count} kills", flush=True)


def run_memory_test(scripts: list[str]) -> None:
    for script in scripts:
        interval = {"dqn_lunar.py": 3_000, "dqn_atari.py": 1_000}.get(script, 2_000)
        flags = f"{COMMON_FLAGS} {WORKLOADS[script].flags} --total-timesteps {10 * interval} --capture-video"
        command = build_script_command(script, f"{flags} --eval-frequency {interval} --checkpoint-frequency {interval}")
        megabytes: list[int] = []
        with tempfile.TemporaryDirectory() as directory, BenchmarkProcess(command, Path(directory)) as process:
            while process.poll():
                if len(process.points[EVAL_RETURN_TAG]) > len(megabytes):
                    megabytes.append(round(psutil.Process(process.process.pid).memory_info().rss / 1e6))
                time.sleep(POLL_SECONDS)
            process.check_status()
        print(f"{script}: MB after each {interval:,} steps: {megabytes}", flush=True)


def run_atari_test(buffer_size: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as name:
        directory = Path(name)
        seconds, peak_megabytes = measure_checkpoint("dqn_atari.py", "--screen-size 84", buffer_size, directory)
        print(f"Saved in {seconds:.1f} s; peak {peak_megabytes / 1e3:.2f} GB")
        run_directory = next(directory.glob("runs/*__*")).relative_to(directory)
        with BenchmarkProcess(build_script_command("dqn_atari.py", f"--resume {run_directory}"), directory) as process:
            process.wait_until(lambda: process.logged_steps > 0)
        seconds = min(points[0].wall_time for points in process.points.values()) - process.launch_time
        print(f"Resumed, to its first logged point, in {seconds:.1f} s; peak {process.peak_megabytes / 1e3:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["kills", "memory", "atari"])
    parser.add_argument("--scripts", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--kills", type=int, default=100, help="over all scripts")
    parser.add_argument("--buffer-size", type=int, default=1_000_000, help="steps to play and store, for atari")
    args = parser.parse_args()
    if args.test == "kills":
        run_kill_test(args.scripts, args.kills)
    elif args.test == "memory":
        run_memory_test(args.scripts)
    else:
        run_atari_test(args.buffer_size)


if __name__ == "__main__":
    main()
