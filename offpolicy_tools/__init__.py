"""Everything that reads a saved run, and video.

A training script calls the functions below through call_tool, which passes the script's module as the first argument.
Users keep edited scripts for years, so these names and signatures are a contract: see CONTRIBUTING.md.
"""

from .evaluation import evaluate_run
from .fine_tuning import initialize_run
from .policies import load_policy
from .resume import resume_run
from .stored_runs import load_default_args
from .video import check_rendering, show_evaluation

__all__ = [
    "check_rendering",
    "evaluate_run",
    "initialize_run",
    "load_default_args",
    "load_policy",
    "resume_run",
    "show_evaluation",
]
