"""The program that sweep.sh starts, with its sweeps on standard input; or one task of a Slurm job array."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[2])  # In a checkout or installed, it holds benchmark and plots.

from benchmark.sweep import slurm
from benchmark.sweep.jobs import Job
from benchmark.sweep.options import parse_options
from benchmark.sweep.plan import parse_sweeps, plan_jobs
from benchmark.sweep.resources import get_cpu_count
from benchmark.sweep.run_index import RunIndex
from benchmark.sweep.runner import print_dry_run, run_jobs
from plots.errors import InputError
from plots.output import warn


def run_sweep(argv: list[str], entries: list[str]) -> int:
    sweeps = parse_sweeps(entries)
    options = parse_options(argv, list(sweeps))
    jobs = plan_jobs(sweeps, options)
    if invalid_jobs := [job for job in jobs if not job.args]:
        warn(f"{len(invalid_jobs)} runs will fail, such as {invalid_jobs[0].name}:\n{invalid_jobs[0].parse_error}")
    max_parallel_jobs = options.jobs or get_cpu_count()
    if options.slurm:
        index = RunIndex()
        if pending_jobs := [job for job in jobs if job.is_pending(index)]:
            slurm.submit_jobs(pending_jobs, options.sbatch, options.jobs, options.dry_run)
        else:
            print(f"All {len(jobs)} runs have finished.")
    elif options.dry_run:
        print_dry_run(jobs, max_parallel_jobs)
    else:
        return run_jobs(jobs, max_parallel_jobs)
    return 0


def main(argv: list[str]) -> int:
    try:
        if argv[:1] == [slurm.TASK_OPTION]:
            return run_jobs([Job.from_json(argv[1])], max_parallel_jobs=1)
        return run_sweep(argv, os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1])
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    except OSError as error:
        raise SystemExit(f"Error: {error}. Check that path, or choose another --runs-dir.") from None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
