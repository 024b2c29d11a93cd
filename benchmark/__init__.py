"""The study's sweeps, the benchmarks and the published results."""

import os
import sys
from pathlib import Path


def run_sweep() -> None:
    """The installed command offpolicy-sweep: sweep.sh, with the Python that it was installed into."""
    script = str(Path(__file__).with_name("sweep.sh"))
    os.execvpe("bash", ["bash", script, *sys.argv[1:]], os.environ | {"PYTHON": sys.executable})
