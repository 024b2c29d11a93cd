"""The CPUs and memory that a sweep may use, and rough estimates of what a run needs."""

import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import psutil

PROCESS_GIGABYTES = 0.8  # Python, torch and the networks
STARTUP_SECONDS = 10
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # psutil does not see the limits of a container or a Slurm job.


def read_cgroup_limits(name: str) -> list[list[int]]:
    """The numbers in each limit file of that name, in this process's cgroup (v2) and its ancestors."""
    if sys.platform != "linux":
        return []
    groups = [Path(group) for group in re.findall(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text())]
    directories = {Path(), *groups, *(parent for group in groups for parent in group.parents)}
    paths = [CGROUP_DIRECTORY / directory / name for directory in directories]
    limits = [path.read_text().split() for path in paths if path.exists()]
    return [list(map(int, limit)) for limit in limits if limit[0] != "max"]


def get_cpu_count() -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    counts += [math.ceil(quota / period) for quota, period in read_cgroup_limits("cpu.max")]
    if "SLURM_CPUS_PER_TASK" in os.environ:  # Not every cluster binds a task to its CPUs.
        counts.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return min(counts)


def get_available_gigabytes() -> float:
    limits = [limit for (limit,) in read_cgroup_limits("memory.max")]
    return min([psutil.virtual_memory().available, *limits]) / 1e9


def estimate_seconds(args: dict[str, Any]) -> float:
    """Roughly, on one core with bf16. A user may have renamed the script, so its flags identify it."""
    if "frame_skip" in args:
        step_seconds = 4e-3 if args.get("network") == "nature" else 1.4e-3
        if args.get("num_envs", 1) > 1:  # native emulators, and the default's larger and less frequent batches
            step_seconds /= 2.4
    elif "embeddings" in args:  # TD7
        step_seconds = 4.5e-3
    elif "exploration_noise" in args:  # DDPG and TD3
        step_seconds = 2e-3
    elif "policy_frequency" in args:  # SAC
        step_seconds = 3.2e-3
    else:
        step_seconds = 2.5e-4 if args.get("num_envs", 1) == 1 else 1.3e-4
    return STARTUP_SECONDS + args.get("total_timesteps", 0) * args.get("updates_per_step", 1) * step_seconds
