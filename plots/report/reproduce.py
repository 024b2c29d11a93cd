"""The code that trained each bundled run, and a shell script that trains the runs again."""

import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from ..flags import to_argv
from ..portable import remove_local_paths
from ..readers.native import read_final_evaluations, read_source_files
from ..runs import Run

EVALUATION_FLAGS = {"seed", "eval_episodes", "eval_epsilon"}
SCRIPT_HEADER = """#!/usr/bin/env bash
# Train each run in data/ again, into runs/. Each block has one run's commands.
set -e
cd "$(dirname "$0")"
ROOT=$PWD
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
"""


def get_code_directory(version: dict[str, Any]) -> str:
    return f"as_run/{version['hash'][:6]}"


def collect_code_files(run: Run) -> dict[str, bytes]:
    """Each version of the run's code by path in the bundle, with the environment importable beside the script."""
    stored_files = read_source_files(run.path)
    module_name = run.flags.get("env_id", "").strip().rpartition(":")[0]
    module_path = PurePosixPath(module_name.removesuffix(".py").strip("./").replace(".", "/"))
    files = {}
    for index, version in enumerate(run.code_versions):
        prefix = f"code-{version['hash'][:6]}/" if index else ""
        directory = PurePosixPath(get_code_directory(version))
        # A run stores the contents of a package without the package's own directory.
        is_package = f"{prefix}environment/__init__.py" in stored_files
        environment_directory = directory / (module_path if is_package else module_path.parent)
        for name, content in stored_files.items():
            if name == f"{prefix}script.py":
                files[str(directory / run.config["script"])] = content
            elif name.startswith(f"{prefix}environment/"):
                files[str(environment_directory / name.removeprefix(f"{prefix}environment/"))] = content
    return files


def format_runs_directory(data_name: str) -> str:
    """Each run has a parent directory of its own, so that a later command can find it with a glob."""
    return f'"$ROOT"/runs/{shlex.quote(data_name)}'


def format_run_commands(run: Run, names: dict[Path, str], files: dict[str, bytes]) -> list[str]:
    """A run's commands. `names` has each run's directory name under data/, and `files` the bundle's contents."""
    script = run.config["script"]
    code_directory = get_code_directory(run.code_versions[0])
    flags = dict(run.config["changed"])
    lines = []
    if len(run.code_versions) > 1:
        return ["# Not reproducible by a command: its code was edited during training. See `code` in its config.json."]
    if f"{code_directory}/{script}" not in files:
        if script not in files:
            return ["# Not reproducible: the run has no copy of its script."]
        lines.append("# The run has no copy of its script, so this uses the current one, whose results may differ.")
        code_directory = ""
        flags = run.experiment_flags  # The defaults may have changed too.
        if b"num_envs" in files[script]:
            flags.setdefault("num_envs", 1)
    source = remove_local_paths(flags.pop("init_from", None), "init_from")
    flags = remove_local_paths(flags) | {"env_id": run.flags["env_id"], "seed": run.flags["seed"]}
    flags["total_timesteps"] = run.config["planned_steps"]
    is_extended = run.flags["total_timesteps"] != run.config["planned_steps"]
    if is_extended:
        flags["keep_checkpoint"] = True
    if run.flags.get("compile") is False:  # Compiling changes the rounding.
        flags["compile"] = False

    python = shlex.join(["python", script])
    runs_directory = format_runs_directory(names[run.path])
    arguments = shlex.join([f"--exp-name={run.flags['exp_name']}", *to_argv(flags)])
    command = f"{python} {arguments} --runs-dir {runs_directory}"
    if source:
        source_name, _, model_file = source.partition("/")
        data_name = next((name for path, name in names.items() if source_name in (path.name, name)), None)
        if data_name is None:
            return ["# Not reproducible: the run that its --init-from names is not in this bundle."]
        command += f" --init-from {format_runs_directory(data_name)}/*__*/{shlex.quote(model_file or 'model.pt')}"
    lines += [f'cd "$ROOT"/{code_directory}', command]
    if is_extended:
        lines.append(f"{python} --resume {runs_directory}/*__* --total-timesteps {run.flags['total_timesteps']}")
    for evaluation in read_final_evaluations(run.path):
        options = {name: value for name, value in evaluation.items() if name in EVALUATION_FLAGS}
        lines.append(f"{python} --evaluate {runs_directory}/*__* {shlex.join(to_argv(options))}")
    return lines


def format_reproduce_script(runs: list[Run], names: dict[Path, str], files: dict[str, bytes]) -> str:
    blocks = [SCRIPT_HEADER]
    for run in sorted(runs, key=lambda run: run.start_time):  # The source of an --init-from comes first.
        blocks.append("\n".join([f"# data/{names[run.path]}", *format_run_commands(run, names, files), ""]))
    return "\n".join(blocks)
