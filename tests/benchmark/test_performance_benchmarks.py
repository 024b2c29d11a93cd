"""The commands that the performance benchmarks run, and how they read the results."""

import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from support.fake_runs import write_events

from benchmark.performance.process import ROOT, BenchmarkProcess, check_compiled
from benchmark.sweep.scripts import import_script
from plots.tags import EVAL_RETURN_TAG

with mock.patch.object(sys, "path", sys.path.copy()):  # As programs, they replace sys.path[0].
    from benchmark.performance import speed, time_to_score


@pytest.mark.parametrize("name", [name for name, workload in speed.WORKLOADS.items() if workload.has_equal_settings])
@pytest.mark.parametrize("cuda", [False, True])
def test_equal_settings_workload_matches_baseline(name, cuda):
    workload = speed.WORKLOADS[name]
    if not (ROOT / workload.script).exists():
        pytest.skip(f"needs {workload.script}")
    command = speed.build_native_command(workload, 1000, "fp32", cuda)
    args = import_script(ROOT / workload.script).parse_args(command[2:])
    assert getattr(args, "num_envs", 1) == 1
    assert args.batch_size == (32 if "dqn" in workload.script else 256)
    assert ("--cuda" if cuda else "--no-cuda") in command


def test_progress_is_first_evaluation_that_reaches_goal():
    with BenchmarkProcess([sys.executable, "-c", ""], Path("work")) as process:
        write_events("work/runs/a__1", {EVAL_RETURN_TAG: [(10, 1), (20, 7), (30, 9)]})
        process.wait()
    process.cpu_samples = [(1e9, 0), (1e9 + 100, 50)]
    assert time_to_score.get_progress(process, 5) == {"steps": 20, "score": 7, "seconds": 20, "reached": True}
    assert time_to_score.get_progress(process, 10) == {"steps": 30, "score": 9, "seconds": 30, "reached": False}


@pytest.mark.parametrize(
    ("reached", "expected"),
    [([True, True], "takes 3.0 times"), ([True, False], "at least 3.0 times"), ([False, True], "too few")],
)
def test_ratio_is_bound_if_goal_was_missed(reached, expected):
    rows = pd.DataFrame({"implementation": ["ours", "sb3"], "seconds": [10, 30], "reached": reached})
    assert expected in time_to_score.describe_ratio(rows)


def test_failed_process_or_eager_fallback_raises():
    with (
        BenchmarkProcess([sys.executable, "-c", "raise SystemExit('Error: cause')"], Path("work")) as process,
        pytest.raises(RuntimeError, match="Error: cause"),
    ):
        process.wait()
    with pytest.raises(RuntimeError, match="ran eagerly"):
        check_compiled(Path("work"))


def test_peak_memory_excludes_parent_process():
    program = "import time; data = b'x' * 50 * 2**20; time.sleep(1)"
    with BenchmarkProcess([sys.executable, "-c", program], Path("work")) as process:
        process.wait()
    assert 50 < process.peak_megabytes < 100
