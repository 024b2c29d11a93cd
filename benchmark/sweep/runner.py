"""Run a sweep's jobs on this machine, as many in parallel as cores and memory allow."""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

from benchmark.sweep import slurm
from benchmark.sweep.jobs import Job
from benchmark.sweep.resources import estimate_seconds, get_available_gigabytes, get_cpu_count
from benchmark.sweep.run_index import RunIndex
from plots.output import warn

SINGLE_THREAD_VARIABLES = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A script checkpoints and exits with 128 + the signal. Signalled while it still imports, it ends with minus the signal.
SIGNALS_BY_EXIT_STATUS = {status: number for number in STOP_SIGNALS for status in (128 + number, -number)}


def get_log_path(job: Job) -> Path:
    job_hash = hashlib.sha256(repr((job.script, job.argv)).encode()).hexdigest()[:6]
    return job.runs_directory / "logs" / (re.sub(r"[^\w.-]+", "_", job.name)[:100] + f"_{job_hash}.log")


def compute_cpus_per_job(jobs: list[Job], max_parallel_jobs: int, index: RunIndex) -> int:
    parallel_job_count = min(max_parallel_jobs, sum(job.is_pending(index) for job in jobs))
    return max(1, get_cpu_count() // max(1, parallel_job_count))


class JobPool:
    def __init__(self, jobs: list[Job], max_parallel_jobs: int) -> None:
        self.waiting = list(jobs)
        self.running: dict[subprocess.Popen, Job] = {}
        self.failed: list[Job] = []
        self.job_stop_signals: list[int] = []  # of the runs that were stopped while the sweep continued
        self.job_count = len(jobs)
        self.done_count = 0
        self.stop_signal = 0
        self.index = RunIndex()
        self.max_parallel_jobs = max_parallel_jobs
        self.cpus_per_job = compute_cpus_per_job(jobs, max_parallel_jobs, self.index)
        self.available_gigabytes = get_available_gigabytes()

    def handle_signal(self, number: int, _frame: object) -> None:
        self.stop_signal = self.stop_signal or number

    def print_status(self, event: str, job: Job) -> None:
        stopped_count = len(self.job_stop_signals)
        remaining_count = self.job_count - self.done_count - len(self.failed) - stopped_count
        stopped = f"{stopped_count} stopped, " if stopped_count else ""
        counts = f"{self.done_count} done, {len(self.failed)} failed, {stopped}{remaining_count} left"
        print(f"[{counts}] {event} {job.name}", flush=True)

    def advance_job(self, job: Job, previous_command: object = None) -> None:
        """Start the job's next command, or count the job as done."""
        command = job.get_next_command(self.index, self.cpus_per_job)
        if command is None or command == previous_command:  # It repeats if the script was edited during the run.
            self.done_count += 1
            self.print_status("finished" if previous_command else "skipped, as finished:", job)
            return
        log_path = get_log_path(job)
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("a") as log:
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | SINGLE_THREAD_VARIABLES,
                process_group=0,  # so that Ctrl-C reaches it once, through this process
            )
        self.running[process] = job
        event = "evaluating" if "--evaluate" in command else "resuming" if "--resume" in command else "started"
        self.print_status(event, job)

    def can_start(self, job: Job) -> bool:
        running = list(self.running.values())
        if len(running) >= self.max_parallel_jobs:
            return False
        if job.best_of and any(map(job.depends_on, self.waiting + running)):
            return False
        return not running or sum(other.estimate_gigabytes() for other in [job, *running]) <= self.available_gigabytes

    def collect_process(self, process: subprocess.Popen) -> None:
        job = self.running.pop(process)
        if process.returncode in SIGNALS_BY_EXIT_STATUS:
            self.job_stop_signals.append(SIGNALS_BY_EXIT_STATUS[process.returncode])
            self.print_status("stopped", job)
            # Its dependents would select the best of an incomplete set of runs.
            self.waiting = [other for other in self.waiting if not other.depends_on(job)]
        elif process.returncode:
            self.failed.append(job)
            self.print_status("FAILED", job)
        else:
            self.index.refresh()
            self.advance_job(job, process.args)

    def run(self) -> None:
        for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR1):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                signal.signal(number, self.handle_signal)
        try:
            while (self.waiting or self.running) and not self.stop_signal:
                if job := next(filter(self.can_start, self.waiting), None):
                    self.waiting.remove(job)
                    self.advance_job(job.resolve_best())
                    continue
                time.sleep(0.2)
                for process in list(self.running):
                    if process.poll() is not None and not self.stop_signal:
                        self.collect_process(process)
        finally:
            for process in self.running:
                process.terminate()
            for process in self.running:
                process.wait()


def run_jobs(jobs: list[Job], max_parallel_jobs: int) -> int:
    """Return the sweep's exit status."""
    pool = JobPool(jobs, max_parallel_jobs)
    pool.run()
    for job in pool.failed:
        warn(f"Failed: {job.name}. Its log: {get_log_path(job)}")
    if pool.stop_signal or pool.job_stop_signals:
        print("Stopped, with each run checkpointed. The same command resumes the sweep.", flush=True)
        if pool.stop_signal == signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ:
            slurm.requeue_job()
        return 128 + (pool.stop_signal or pool.job_stop_signals[0])
    return int(bool(pool.failed))


def print_dry_run(jobs: list[Job], max_parallel_jobs: int) -> None:
    index = RunIndex()
    cpus_per_job = compute_cpus_per_job(jobs, max_parallel_jobs, index)
    durations = []
    for job in map(Job.resolve_best, jobs):
        if command := job.get_next_command(index, cpus_per_job):
            print(shlex.join(command))
            durations.append(estimate_seconds(job.args))
    minutes = max([sum(durations) / max_parallel_jobs, *durations]) / 60
    duration = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
    warn(f"{len(durations)} of {len(jobs)} runs to do: roughly {duration}, {max_parallel_jobs} at a time.")
    warn("That is on a recent CPU with bf16. An older one without it takes up to five times as long.")
