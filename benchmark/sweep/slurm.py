"""Submit a sweep to Slurm as job arrays. Each task is a sweep of one job, so it resumes when it is requeued."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from benchmark.sweep.jobs import Job
from plots.errors import InputError

TASK_OPTION = "--slurm-task"
WARNING_SECONDS = 60  # This long before its time limit, a task gets SIGUSR1, checkpoints and requeues itself.
MEMORY_OPTION_PATTERN = r"--mem(-per-[cg]pu)?(=|$)"  # --mem-bind is not a size.


def requeue_job() -> None:
    """Requeue the task that this process runs in. An array's own id would requeue all of its tasks."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    else:
        job_id = os.environ["SLURM_JOB_ID"]
    subprocess.run(["scontrol", "requeue", job_id], check=False)


def format_memory_option(jobs: list[Job]) -> str:
    """Enough for the largest full replay buffer, plus a gigabyte for the sweep's own process."""
    if unknown := [job for job in jobs if job.args and job.step_bytes is None]:
        raise InputError(
            f"the environment of {unknown[0].name} cannot be created here, so its memory is unknown. "
            'Fix that, or name the memory, as in --sbatch "--mem=8G".'
        )
    return f"--mem={math.ceil(max(job.estimate_gigabytes(full_buffer=True) for job in jobs) + 1)}G"


def format_batch_script(jobs: list[Job]) -> str:
    lines = ["#!/bin/sh", 'case "$SLURM_ARRAY_TASK_ID" in']
    for index, job in enumerate(jobs):
        command = [sys.executable, str(Path(__file__).with_name("__main__.py")), TASK_OPTION, job.to_json()]
        lines.append(f"  {index}) exec {shlex.join(command)} ;;")
    return "\n".join([*lines, "esac", ""])


def get_log_directory(jobs: list[Job]) -> Path:
    return jobs[0].runs_directory.resolve() / "logs"


def build_sbatch_command(jobs: list[Job], user_options: list[str], max_parallel_jobs: int | None) -> list[str]:
    has_memory_option = any(re.match(MEMORY_OPTION_PATTERN, option) for option in user_options)
    return [
        "sbatch",
        "--parsable",
        "--job-name=offpolicy",
        "--requeue",
        "--open-mode=append",
        f"--array=0-{len(jobs) - 1}" + (f"%{max_parallel_jobs}" if max_parallel_jobs else ""),
        "--cpus-per-task=1",
        f"--signal=B:USR1@{WARNING_SECONDS}",
        f"--output={str(get_log_directory(jobs)).replace('%', '%%')}/slurm-%A_%a.log",
        *([] if has_memory_option else [format_memory_option(jobs)]),
        *user_options,
    ]


def print_submission(command: list[str], jobs: list[Job], is_first: bool) -> None:
    script = f"<<'SCRIPT'\n{format_batch_script(jobs)}SCRIPT"
    if is_first:
        print(f"first=$({shlex.join(command)} {script}\n)")
    else:
        print(f'{shlex.join(command)} --dependency="afterany:${{first%%;*}}" {script}')


def submit_jobs(jobs: list[Job], user_options: list[str], max_parallel_jobs: int | None, dry_run: bool) -> None:
    """One array, and after it a second for the jobs that depend on the first."""
    if not dry_run and not shutil.which("sbatch"):
        raise InputError("there is no sbatch here. Use a cluster's login node, or omit --slurm.")
    independent_jobs: list[Job] = []
    dependent_jobs: list[Job] = []
    for job in jobs:
        (dependent_jobs if job.best_of and any(map(job.depends_on, jobs)) else independent_jobs).append(job)
    stages = [stage for stage in (independent_jobs, dependent_jobs) if stage]
    # Built before anything is submitted, so that an error cannot leave half a sweep in the queue.
    commands = [build_sbatch_command(stage, user_options, max_parallel_jobs) for stage in stages]
    dependency: list[str] = []
    for stage, command in zip(stages, commands, strict=True):
        if dry_run:
            print_submission(command, stage, is_first=stage is independent_jobs)
            continue
        get_log_directory(stage).mkdir(parents=True, exist_ok=True)
        result = subprocess.run(
            command + dependency, input=format_batch_script(stage), stdout=subprocess.PIPE, text=True
        )
        if result.returncode:
            raise InputError(f"sbatch rejected {len(stage)} runs, or one failed under --wait. See above.")
        array_id = result.stdout.strip().split(";")[0]
        dependency = [f"--dependency=afterany:{array_id}"]
        print(f"Submitted {len(stage)} runs as job array {array_id}. Their logs go to {get_log_directory(stage)}.")
