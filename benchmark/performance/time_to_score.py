"""Time to a score: the scripts' defaults against Stable-Baselines3 with RL Zoo's hyperparameters. Linux only.

python benchmark/performance/time_to_score.py      # hours; installs the baseline first
python benchmark/performance/time_to_score.py --workloads lunar --baseline-seeds 1 2 3

A workload's runs start together on one pinned core, and each is charged its own CPU time from launch, with a warm
compiler cache. A run finishes at its first evaluation of 10 greedy episodes whose mean reaches the goal.
On HalfCheetah, TD7 is compared with the baseline's TD3. On Atari, the Zoo's hyperparameters are for 10M steps.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

sys.path[0] = str(Path(__file__).resolve().parents[2])

from benchmark.performance.baselines import install_baselines
from benchmark.performance.process import BenchmarkProcess, build_script_command, check_compiled
from plots.tags import EVAL_RETURN_TAG

POLL_SECONDS = 0.5


class Workload(NamedTuple):
    script: str
    env_id: str
    goal: float
    eval_frequency: int


WORKLOADS = {
    "lunar": Workload("dqn_lunar.py", "LunarLander-v3", 200, 10_000),
    "cheetah": Workload("td7_continuous.py", "HalfCheetah-v5", 8000, 10_000),
    "atari": Workload("dqn_atari.py", "MsPacman-v0", 1000, 25_000),
}


def get_progress(process: BenchmarkProcess, goal: float) -> dict[str, Any]:
    """Its first evaluation that reached the goal, or else its latest."""
    evaluations = process.points[EVAL_RETURN_TAG]
    if not evaluations:
        return {"steps": 0, "score": float("nan"), "seconds": 0.0, "reached": False}
    point = next((point for point in evaluations if point.value >= goal), evaluations[-1])
    seconds = process.get_cpu_seconds(point.wall_time)
    return {"steps": point.step, "score": point.value, "seconds": seconds, "reached": point.value >= goal}


def wait_for_results(
    processes: dict[tuple[str, int], BenchmarkProcess], goal: float, timeout_factor: float
) -> list[dict[str, Any]]:
    running = dict(processes)
    results: dict[tuple[str, int], dict[str, Any]] = {}
    timeout = float("inf")  # until every native run has ended
    while running:
        time.sleep(POLL_SECONDS)
        for key, process in list(running.items()):
            is_running = process.poll()
            process.check_status()
            progress = get_progress(process, goal)
            if not is_running or progress["reached"] or progress["seconds"] > timeout:
                results[key] = progress
                running.pop(key).stop(signal.SIGKILL)
        if not any(implementation == "ours" for implementation, _ in running):
            native_seconds = [result["seconds"] for key, result in results.items() if key[0] == "ours"]
            timeout = timeout_factor * statistics.median(native_seconds)
    return [{"implementation": name, "seed": seed} | results[name, seed] for name, seed in processes]


def run_workload(name: str, goal: float, baseline_python: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    flags = f"--env-id {workload.env_id} --eval-frequency {workload.eval_frequency} --no-cuda"
    commands = {}
    for seed in args.seeds:
        commands["ours", seed] = build_script_command(workload.script, f"{flags} --eval-episodes 10 --seed {seed}")
    for seed in args.baseline_seeds:
        worker = str(Path(__file__).with_name("time_to_score_worker.py"))
        commands["sb3", seed] = [
            baseline_python,
            worker,
            name,
            workload.env_id,
            str(seed),
            str(workload.eval_frequency),
        ]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        cache = Path(directory, "cache")

        def start_process(command: list[str], subdirectory: str) -> BenchmarkProcess:
            return stack.enter_context(BenchmarkProcess(command, Path(directory, subdirectory), cache))

        warmup_flags = f"{flags} --eval-episodes 1 --learning-starts 500 --total-timesteps 700"
        start_process(build_script_command(workload.script, warmup_flags), "warmup").wait()
        check_compiled(cache)
        processes = {key: start_process(command, f"{key[0]}-{key[1]}") for key, command in commands.items()}
        return [{"workload": name} | row for row in wait_for_results(processes, goal, args.timeout_factor)]


def describe_ratio(rows: pd.DataFrame) -> str:
    """A run that missed the goal would have needed more time, so a median that depends on one is a lower bound."""
    medians, is_bound = {}, {}
    for implementation, runs in rows.groupby("implementation"):
        medians[implementation] = runs["seconds"].median()
        seconds_to_goal = runs["seconds"].where(runs["reached"], float("inf"))
        is_bound[implementation] = seconds_to_goal.median() > medians[implementation]
    if is_bound["ours"]:
        return "too few of the script's runs reached the goal"
    qualifier = "at least " if is_bound["sb3"] else ""
    return f"the baseline takes {qualifier}{medians['sb3'] / medians['ours']:.1f} times as long"


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--baseline-seeds", nargs="+", type=int, default=[1])
    parser.add_argument(
        "--timeout-factor", type=float, default=12, help="stop a baseline at this multiple of the script's median time"
    )
    parser.add_argument("--goal", type=float, help="override the workload's goal")
    parser.add_argument("--core", type=int, choices=cores, default=cores[0])
    parser.add_argument("--out", type=Path, help="a CSV file with a row for each run")
    args = parser.parse_args()
    if args.out and not args.out.parent.is_dir():
        parser.error(f"the directory of --out {args.out} does not exist")
    baseline_python = install_baselines({"sb3"})
    os.sched_setaffinity(0, {args.core})  # Every child inherits it.
    tables = []
    for name in args.workloads:
        goal = WORKLOADS[name].goal if args.goal is None else args.goal
        table = pd.DataFrame(run_workload(name, goal, baseline_python, args)).round(1)
        print(f"{table.to_string(index=False)}\n{name}, to {goal:g}: {describe_ratio(table)}\n", flush=True)
        tables.append(table)
        if args.out:
            pd.concat(tables).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
