"""What each feature costs in CPU time, at a small and a large size, as the table of docs/performance.md. Linux only.

python benchmark/performance/costs.py                 # about 15 minutes
python benchmark/performance/costs.py steps video
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[2])

from benchmark.performance.process import ROOT, BenchmarkProcess, build_script_command, measure_checkpoint
from plots.tags import SPEED_TAG

Rows = Iterator[tuple[str, str]]
HUMANOID = "--env-id Humanoid-v5"
STEP_VARIANTS = {
    "dqn_lunar": ["", "--prioritized", "--n-step 3", "--n-step 100", "--batch-size 1024"],
    "dqn_atari": ["", "--prioritized", "--n-step 3", "--n-step 100"],
    "td3_continuous": ["", HUMANOID, "--batch-size 1024"],
    "td7_continuous": ["", HUMANOID],
    "sac_continuous": ["", HUMANOID],
}
CHECKPOINT_VARIANTS = [("dqn_lunar", "", 20_000), ("td3_continuous", HUMANOID, 100_000), ("dqn_atari", "", 100_000)]
COMMON_FLAGS = "--no-cuda --eval-frequency 0 --eval-episodes 1"
WARMUP_STEPS = 1_000
TIMED_SECONDS = 3


def measure_cpu_seconds(function: Callable[[], Any]) -> float:
    """Including child processes, such as the video encoder."""
    start = time.process_time() + sum(os.times()[2:4])
    function()
    return time.process_time() + sum(os.times()[2:4]) - start


def format_command(name: str, flags: str) -> str:
    return f"`{name}.py {flags}`" if flags else f"`{name}.py`"


def train_script(name: str, flags: str) -> Path:
    script = import_module(name)
    return script.train(script.parse_args(f"{COMMON_FLAGS} {flags}".split()))


def create_untrained_run(name: str) -> Path:
    return train_script(name, "--total-timesteps 1 --learning-starts 1 --no-compile")


def measure_step_seconds(name: str, flags: str) -> float:
    """CPU time between two logged points, after the update has compiled."""
    flags += " --exploration-fraction 0" if "dqn" in name else ""
    command = build_script_command(f"{name}.py", f"{COMMON_FLAGS} --learning-starts 500 --total-timesteps 1e5 {flags}")
    with tempfile.TemporaryDirectory(dir=".") as directory, BenchmarkProcess(command, Path(directory)) as process:
        process.wait_until(lambda: any(point.step >= WARMUP_STEPS for point in process.points[SPEED_TAG]))
        points = process.points[SPEED_TAG]
        first = next(point for point in points if point.step >= WARMUP_STEPS)
        process.wait_until(lambda: points[-1].wall_time - first.wall_time > TIMED_SECONDS)
        process.poll()
    seconds = process.get_cpu_seconds(points[-1].wall_time) - process.get_cpu_seconds(first.wall_time)
    return seconds / (points[-1].step - first.step)


def measure_steps() -> Rows:
    for name, variants in STEP_VARIANTS.items():
        for flags in variants:
            yield f"A step of {format_command(name, flags)}", f"{1e3 * measure_step_seconds(name, flags):.2f} ms"


def measure_evaluations(flags: str) -> Rows:
    for name in STEP_VARIANTS:
        script = import_module(name)
        args = script.parse_args(["--evaluate", str(create_untrained_run(name)), *flags.split()])
        seconds = measure_cpu_seconds(partial(script.evaluate_run, args))
        yield f"{format_command(name, f'--evaluate RUN {flags}')}, untrained", f"{seconds:.1f} s"


def measure_checkpoints() -> Rows:
    for name, flags, steps in CHECKPOINT_VARIANTS:
        with tempfile.TemporaryDirectory(dir=".") as directory:
            seconds, _ = measure_checkpoint(f"{name}.py", flags, steps, Path(directory))
        yield f"A checkpoint of {format_command(name, flags)} with {steps:,} steps, wall-clock", f"{seconds:.2f} s"


def measure_policies() -> Rows:
    for name in STEP_VARIANTS:
        script = import_module(name)
        run_directory = create_untrained_run(name)
        with script.make_env(script.Args()) as env:
            observation, _ = env.reset(seed=0)
        policy = script.load_policy(run_directory)
        load_seconds = measure_cpu_seconds(partial(script.load_policy, run_directory))
        action_milliseconds = sum(measure_cpu_seconds(partial(policy, observation)) for _ in range(1000))
        yield f"`{name}.load_policy`; an action", f"{load_seconds:.2f} s; {action_milliseconds:.2f} ms"


def measure_repeated_training() -> Rows:
    durations = [
        measure_cpu_seconds(partial(train_script, "dqn_lunar", f"--total-timesteps 2000 --seed {seed}"))
        for seed in range(20)
    ]
    description = "`train()` 20 times, 2,000 LunarLander steps each: the second; the last"
    yield description, f"{durations[1]:.1f} s; {durations[-1]:.1f} s"


def measure_sweep() -> Rows:
    command = [str(ROOT / "benchmark/sweep.sh"), "run", "dqn_lunar.py", "--seeds", " ".join(map(str, range(100)))]
    command += ["--runs-dir", "sweep", "--", "--total-timesteps", "100", "--eval-episodes", "1", "--no-compile"]
    run_sweep = partial(subprocess.run, command, check=True, capture_output=True)
    first_seconds = measure_cpu_seconds(run_sweep)
    second_seconds = measure_cpu_seconds(run_sweep)
    description = "A sweep of 100 runs of 100 steps; the same again, to skip them"
    yield description, f"{first_seconds:.0f} s; {second_seconds:.0f} s"


MEASUREMENTS: dict[str, Callable[[], Rows]] = {
    "steps": measure_steps,
    "evaluation": partial(measure_evaluations, "--eval-episodes 10"),
    "video": partial(measure_evaluations, "--eval-episodes 1 --capture-video"),
    "checkpoints": measure_checkpoints,
    "policies": measure_policies,
    "repeats": measure_repeated_training,
    "sweep": measure_sweep,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(MEASUREMENTS), help=f"of {', '.join(MEASUREMENTS)}")
    groups = parser.parse_args().groups
    if unknown := set(groups) - MEASUREMENTS.keys():
        parser.error(f"there is no group {', '.join(unknown)}")
    os.environ["PYTHON"] = sys.executable
    os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads it once, at its import.
    table_output = sys.stdout
    # In the working directory, since /tmp may be in memory, which would make checkpoints look faster.
    with tempfile.TemporaryDirectory(dir=".") as directory, chdir(directory), redirect_stdout(sys.stderr):
        for name in groups:
            for description, cost in MEASUREMENTS[name]():
                print(f"| {description} | {cost} |", file=table_output, flush=True)


if __name__ == "__main__":
    main()
