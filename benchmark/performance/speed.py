"""Time the scripts beside Stable-Baselines3 and SBX: one pinned core, interleaved rounds. Linux only.

python benchmark/performance/speed.py                      # about an hour; installs the baselines first
python benchmark/performance/speed.py --cuda --all-cores   # on a GPU, without SBX
python benchmark/performance/speed.py --workloads lunar --rounds 3
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

sys.path[0] = str(Path(__file__).resolve().parents[2])

from benchmark.performance.baselines import install_baselines
from benchmark.performance.process import ROOT, BenchmarkProcess, build_script_command, check_compiled
from benchmark.sweep.scripts import get_flag_names
from plots.flags import format_flags
from plots.tags import SPEED_TAG

LEARNING_STARTS = 500


class Workload(NamedTuple):
    script: str
    flags: str
    timed_steps: dict[str, int]  # by library, so that each is timed for several seconds
    warmup_steps: int = 700  # Timing starts here, when every implementation has compiled.
    has_equal_settings: bool = True


CONSTANT_EPSILON = "--exploration-fraction 0 --end-e 0.01"
ACTOR_CRITIC = "--actor-hidden-sizes 256 256 --critic-hidden-sizes 256 256 --batch-size 256 --updates-per-step 1"
WORKLOADS = {
    "lunar": Workload(
        "dqn_lunar.py",
        f"{CONSTANT_EPSILON} --hidden-sizes 64 64 --no-layer-norm --batch-size 32 --train-frequency 1",
        {"ours": 16_000, "sb3": 4_000, "sbx": 6_000},
    ),
    "td3": Workload(
        "td3_continuous.py", f"{ACTOR_CRITIC} --policy-frequency 2", {"ours": 2_000, "sb3": 600, "sbx": 1_000}
    ),
    "ddpg": Workload(
        "ddpg_continuous.py", f"{ACTOR_CRITIC} --policy-frequency 1", {"ours": 2_000, "sb3": 600, "sbx": 1_000}
    ),
    "sac": Workload(
        "sac_continuous.py", f"{ACTOR_CRITIC} --policy-frequency 1", {"ours": 1_500, "sb3": 500, "sbx": 1_000}
    ),
    "atari": Workload(
        "dqn_atari.py",
        f"{CONSTANT_EPSILON} --network nature --batch-size 32 --train-frequency 4",
        {"ours": 1_200, "sb3": 600, "sbx": 400},
    ),
    # The baseline runs as in "atari". The script keeps its own network, environment count and batch size.
    "atari-defaults": Workload(
        "dqn_atari.py",
        CONSTANT_EPSILON,
        {"ours": 16_000, "sb3": 600, "sbx": 400},
        warmup_steps=1_500,
        has_equal_settings=False,
    ),
}


def build_native_command(workload: Workload, last_step: int, precision: str, cuda: bool) -> list[str]:
    flags = {
        "learning_starts": LEARNING_STARTS,
        "total_timesteps": last_step,
        "buffer_size": 50_000,
        "eval_frequency": 0,
        "eval_episodes": 1,
        "precision": precision,
        "cuda": cuda,
    }
    if workload.has_equal_settings and "num_envs" in (get_flag_names(ROOT / workload.script) or []):
        flags["num_envs"] = 1
    return build_script_command(workload.script, f"{workload.flags} {format_flags(flags)}")


def measure_speed(name: str, implementation: str, cuda: bool, cache: Path, baseline_python: str) -> dict[str, float]:
    """Run once: the steady speed, the seconds from launch to the end of the warm-up, and the peak memory."""
    workload = WORKLOADS[name]
    library, _, precision = implementation.partition("-")
    first_step = workload.warmup_steps
    last_step = first_step + workload.timed_steps[library] * (2 if cuda else 1)
    if library == "ours":
        command = build_native_command(workload, last_step, precision, cuda)
    else:
        command = [baseline_python, str(Path(__file__).with_name("speed_worker.py")), implementation, name]
        command += ["cuda" if cuda else "cpu", *map(str, [LEARNING_STARTS, first_step, last_step])]
    with tempfile.TemporaryDirectory() as directory, BenchmarkProcess(command, Path(directory), cache) as process:
        process.wait()
        if library == "ours":
            check_compiled(cache)
            # With several environments, a log falls on the first step count that crosses a multiple of its frequency.
            points = [point for point in process.points[SPEED_TAG] if first_step <= point.step < last_step]
            first_step, last_step = points[0].step, points[-1].step
            start_time, end_time = points[0].wall_time, points[-1].wall_time
        else:
            start_time, end_time = json.loads(Path(directory, "timestamps.json").read_text())
    return {
        "steps_per_s": (last_step - first_step) / (end_time - start_time),
        "startup_s": start_time - process.launch_time,
        "mb": process.peak_megabytes,
    }


def summarize_measurements(rows: pd.DataFrame) -> str:
    """Round 0 is the scripts' cold compile. Ratios pair the runs of one round, which had a similar machine load."""
    lines = []
    for workload, runs in rows.groupby("workload", sort=False):
        warm_runs = runs[runs["round"] > 0]
        table = warm_runs.groupby("implementation", sort=False)[["steps_per_s", "startup_s", "mb"]].median()
        table["cold_startup_s"] = runs[runs["round"] == 0].set_index("implementation")["startup_s"]
        lines += [f"\n{workload}", table.round(1).to_string(na_rep="-", index_names=False)]
        speeds = warm_runs.pivot(index="round", columns="implementation", values="steps_per_s")
        for native in speeds.filter(like="ours"):
            for baseline in speeds.filter(like="sb"):
                ratio = speeds[native] / speeds[baseline]
                lines.append(f"{native} / {baseline}: {ratio.median():.2f} ({ratio.min():.2f} to {ratio.max():.2f})")
    return "\n".join(lines)


def select_native_implementations(name: str, args: argparse.Namespace) -> list[str]:
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
    if args.cuda:
        return ["ours-auto"]  # TF32
    if not has_bf16 or name == "lunar":  # On the small network, bf16 is no faster.
        return ["ours-fp32"]
    return [implementation for implementation in ["ours-bf16", "ours-fp32"] if implementation not in args.skip]


def parse_args() -> argparse.Namespace:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--core", type=int, choices=cores, default=cores[0])
    parser.add_argument("--all-cores", action="store_true", help="do not pin, so that emulators can run in parallel")
    parser.add_argument("--skip", nargs="+", choices=["ours-fp32", "sb3", "sbx"], default=[], help="do not time these")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--out", type=Path, help="a CSV file for every measurement")
    args = parser.parse_args()
    if args.cuda and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU here: omit --cuda, or install a CUDA build")
    if args.out and not args.out.parent.is_dir():
        parser.error(f"the directory of --out {args.out} does not exist")
    return args


def main() -> None:
    args = parse_args()
    baselines = [name for name in ["sb3", "sb3-fused", *([] if args.cuda else ["sbx"])] if name not in args.skip]
    baseline_python = install_baselines({name.partition("-")[0] for name in baselines})
    if not args.all_cores:
        os.sched_setaffinity(0, {args.core})  # Every child inherits it.
    rows = []
    with tempfile.TemporaryDirectory() as caches:
        for name in args.workloads:
            native = select_native_implementations(name, args)
            for round_index in range(args.rounds + 1):
                implementations = native + baselines if round_index else native
                for implementation in reversed(implementations) if round_index % 2 else implementations:
                    cache = Path(caches, f"{name}-{implementation}")
                    metrics = measure_speed(name, implementation, args.cuda, cache, baseline_python)
                    rows.append({"workload": name, "round": round_index, "implementation": implementation} | metrics)
                    speed = f"{metrics['steps_per_s']:.0f} steps/s"
                    print(f"{name}, round {round_index}, {implementation}: {speed}", file=sys.stderr)
            if args.out:
                pd.DataFrame(rows).round(2).to_csv(args.out, index=False)
    print(summarize_measurements(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
