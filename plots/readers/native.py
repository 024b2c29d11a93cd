"""Read the files that the training scripts write, in stored formats 1 to 3."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..runs import Run
from ..tags import SPEED_TAG

LATEST_FORMAT = 3
CONDENSED_CURVES_FILE = "curves.csv"  # replaces the event files in a condensed run
CONDENSED_CODE_FILE = "code.zip"  # replaces its source files
METADATA_GLOBS = ["config.json", "result.json", "evaluation-*.json"]
SOURCE_GLOBS = ["script.py", "environment/**/*.py", "code-*/**/*.py"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is corrupt ({error}). Restore it, or move that run away.") from None


def read_config(directory: Path) -> dict[str, Any]:
    """Empty unless the directory is a native run."""
    config = read_json(directory / "config.json")
    if "run_id" not in config or "script_hash" not in config:
        return {}
    if config["format"] > LATEST_FORMAT:
        raise InputError(f"{directory} has format {config['format']}, which is newer. Upgrade offpolicy.")
    return config


def find_metadata_files(directory: Path) -> list[Path]:
    """The JSON files that the scripts write. Any other is the user's, and may be private."""
    return [path for pattern in METADATA_GLOBS for path in sorted(directory.glob(pattern))]


def read_source_files(directory: Path) -> dict[str, bytes]:
    """Every version of the script and the environment module, by path relative to the run directory."""
    if (directory / CONDENSED_CODE_FILE).exists():
        try:
            with zipfile.ZipFile(directory / CONDENSED_CODE_FILE) as archive:
                return {name: archive.read(name) for name in archive.namelist()}
        except zipfile.BadZipFile:
            raise InputError(f"{directory / CONDENSED_CODE_FILE} is corrupt. Condense that run again.") from None
    paths = [path for pattern in SOURCE_GLOBS for path in sorted(directory.glob(pattern))]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_final_evaluations(directory: Path) -> list[dict[str, Any]]:
    """The --evaluate results of a finished run's final model on its training environment."""
    final_steps = read_json(directory / "result.json").get("steps")
    return [
        evaluation
        for evaluation in map(read_json, sorted(directory.glob("evaluation-*.json")))
        if final_steps is not None
        and evaluation.get("steps") == final_steps
        and evaluation.get("model", "model.pt") == "model.pt"
        and evaluation.get("is_training_env") is not False
    ]


def get_algorithm(config: dict[str, Any]) -> str:
    """Formats 1 and 2 do not store it, and users rename scripts, so there a flag identifies it."""
    # In this order, since TD7 also has TD3's flags, and TD3 has DDPG's.
    by_flag = {"double_q": "DQN", "embeddings": "TD7", "policy_noise": "TD3", "exploration_noise": "DDPG"}
    algorithm = config.get("algorithm") or next((name for flag, name in by_flag.items() if flag in config["args"]), "")
    return "Double DQN" if algorithm == "DQN" and config["args"].get("double_q") else algorithm


def remove_seed_suffix(name: str, seed: str) -> str:
    """Drop a trailing _N, -N, _seedN or _sN where N is `seed`, but not the exponent of 1e-3, as W&B groups do."""
    return re.sub(rf"(?<=.)(_|(?<!\d[eE])-)(seed|s)?_?0*{re.escape(seed)}$", "", name)


def build_native_run(directory: Path, config: dict[str, Any], curves: dict[str, pd.Series], logs: list[Path]) -> Run:
    args = config["args"]
    speed = curves.get(SPEED_TAG)
    return Run(
        path=directory,
        name=remove_seed_suffix(args["exp_name"], str(args["seed"])),
        curves=curves,
        log_files=logs,
        env=config["env_id"],
        seed=str(args["seed"]),
        group_key=config["group"].split()[-1],  # Only the hash: format 1 precedes it with the non-default flags.
        algorithm=get_algorithm(config),
        flags=args,
        # SPS is the mean since step 0, and unlike the events' timestamps it survives condensing.
        elapsed_seconds=None if speed is None else speed.index.to_series() / speed,
        config=config,
        result=read_json(directory / "result.json"),
    )


def restore_constant_suffixes(runs: list[Run]) -> None:
    """If layers_2 ran with seeds 1, 2 and 3, its 2 is not a seed, even in the run whose seed is 2."""

    def get_identity(run: Run) -> str:
        parts = [run.env, run.flags["exp_name"], run.experiment_flags, run.code_versions, run.config["planned_steps"]]
        return json.dumps(parts, sort_keys=True)

    group_keys = {get_identity(run): run.group_key for run in runs if run.name == run.flags["exp_name"]}
    for run in runs:
        if run.name != run.flags["exp_name"] and (group_key := group_keys.get(get_identity(run))):
            run.name = run.flags["exp_name"]
            run.group_key = group_key
