"""Build runs from other programs' logs, and infer each one's name, seed and environment from its path."""

import json
import re
from collections import defaultdict
from functools import cache
from importlib import import_module
from pathlib import Path

import pandas as pd

from ..output import warn
from ..runs import Run
from ..tags import EPISODE_RETURN_TAG, MEAN_RETURN_TAG, find_tag_aliases

CLEANRL_PATTERN = r"(?P<env>.+?)__(?P<name>.+)__(?P<seed>\d+)__\d+"
COURSE_PATTERN = r"(?P<name>.+?)_(?P<env>[^_]+-v\d+)_\d\d-\d\d-\d{4}[\d_-]*"  # q2_dqn_1_LunarLander-v3_<date>
ENV_PATTERN = r"(?<![A-Za-z0-9])(ALE[-_])?([A-Z][A-Za-z0-9]*)(-v\d+)(?![A-Za-z0-9])"
TIMESTAMP_PATTERN = r"\d{6,8}[-_]\d{6}|\d{4}-\d\d-\d\d[\dT_:-]*"
EXPLICIT_SEED_PATTERN = r"(?P<name>.*?)(^|[_-])(seed[_=-]?|s(?=\d))(?P<seed>\d+)"
NUMBERED_PATTERN = r"(?P<name>.+)(_|(?<![\d.][eE])-)(?P<seed>\d+)"
# After one of these words, a number is that hyperparameter's value.
HYPERPARAMETER_PATTERN = (
    r"(.*[^a-z])?(lr|rate|gamma|tau|alpha|beta|lambda|rho|eps|epsilon|noise|batch|bs|buffer|size|hidden|width|depth"
    r"|layer|dim|n|k|n?step|freq|frequency|delay|skip|stack|update|utd|critic|epoch|env|worker|horizon|scale)s?"
)


def build_external_run(path: Path, name: str, curves: dict[str, pd.Series], log_files: list[Path]) -> Run:
    """`name` is empty where the run is named after its directory. identify_external_runs completes the result."""
    aliases = find_tag_aliases(curves)
    curves = curves | {native_tag: curves[alias] for native_tag, alias in aliases.items()}
    if EPISODE_RETURN_TAG in curves and MEAN_RETURN_TAG not in curves:
        curves[MEAN_RETURN_TAG] = curves[EPISODE_RETURN_TAG].rolling(100, min_periods=1).mean()
        aliases[MEAN_RETURN_TAG] = EPISODE_RETURN_TAG
    return Run(path, name, curves, log_files, tag_aliases=aliases)


@cache
def get_registered_env_names() -> set[str]:
    import_module("ale_py")  # It registers the Atari games. Both imports are slow, and rarely needed.
    return {spec.name for spec in import_module("gymnasium").registry.values()}


def split_env(component: str, known_envs: set[str]) -> tuple[str, str]:
    """The environment id in a path component, and the rest of it. Thesis-v2 is not one, as nothing registers it."""
    for match in re.finditer(ENV_PATTERN, component):
        env = ("ALE/" if match[1] else "") + match[2] + match[3]
        if env in known_envs or match[2] in get_registered_env_names():
            parts = component[: match.start()].strip("_- "), component[match.end() :].strip("_- ")
            return env, "_".join(filter(None, parts))
    return "", component


def parse_path(run: Run, known_envs: set[str]) -> Path:
    """Set the run's name and environment, and its seed if explicit. Return the directory that holds its siblings."""
    directory = run.path.parent if run.path.is_file() else run.path
    location = directory / "file" if run.name else directory
    components = [(run.name or directory.name, location.parent)]
    components += [(parent.name, parent.parent) for parent in location.parents if parent.name]
    title, run.naming_root = components[0]
    if match := re.fullmatch(CLEANRL_PATTERN, title, re.DOTALL) or re.fullmatch(COURSE_PATTERN, title, re.DOTALL):
        run.name = match["name"]
        run.seed = match.groupdict().get("seed", "")
        run.env = run.env or match["env"]
        return location.parent
    run.name, suffix, siblings_directory = "", "", location.parent
    for component, parent in components:
        if run.name and run.env:
            break
        env, text = split_env(component, known_envs)
        if env or not run.name:
            run.naming_root = parent
        run.env = run.env or env
        if run.name or not text or re.fullmatch(TIMESTAMP_PATTERN, text):
            continue
        if env and text.isdigit() and not suffix:  # RL Zoo: algo/Env-v1_1
            suffix = f"_seed{text}"
        elif re.fullmatch(r"(seed[_=-]?)?\d+", text) and not suffix:  # algo/0 or algo/seed0
            suffix = f"_{text}"
        else:
            run.name = text + suffix
            siblings_directory = parent
    run.name = run.name or title
    return siblings_directory


def assign_numbered_seeds(runs: list[Run], name: str) -> None:
    """Make sac_1 and sac_2 two seeds of `name`. In net_32 and net_64, or n_step_1 and n_step_2, numbers are values."""
    seeds = [run.name[len(name) + 1 :] for run in runs]
    numbers = sorted(set(map(int, seeds)))
    is_counter = numbers[-1] - numbers[0] == len(numbers) - 1 and (len(numbers) > 1 or numbers[0] <= 1)
    if re.fullmatch(HYPERPARAMETER_PATTERN, name, re.IGNORECASE):
        return
    if is_counter:
        for run, seed in zip(runs, seeds, strict=True):
            run.name = name
            run.seed = seed
    elif len(numbers) > 1:
        warn(
            f"{', '.join(run.name for run in runs)} are separate configurations, since their numbers are not "
            f"consecutive. If those are seeds, end each name as in {name}_seed{numbers[0]}."
        )


def identify_external_runs(runs: list[Run], known_envs: set[str]) -> None:
    """Set each run's name, seed, environment, algorithm and group key."""
    numbered_runs = defaultdict(list)
    for run in runs:
        siblings_directory = parse_path(run, known_envs)
        log_kind = sorted(run.curves) if run.path.is_file() else []
        run.group_key = json.dumps(run.experiment_flags or [str(siblings_directory), log_kind], sort_keys=True)
        run.seed = run.seed or run.flags.get("seed", "")
        explicit = re.fullmatch(EXPLICIT_SEED_PATTERN, run.name, re.IGNORECASE)
        match = explicit or re.fullmatch(NUMBERED_PATTERN, run.name)
        if not match or not match["name"]:
            continue
        if run.seed == match["seed"] or (explicit and not run.seed):
            run.name = match["name"]
            run.seed = match["seed"]
        elif not run.seed:
            numbered_runs[run.env, run.group_key, match["name"]].append(run)
    for (_, _, name), siblings in numbered_runs.items():
        assign_numbered_seeds(siblings, name)
    for run in runs:
        run.seed = run.seed or str(run.path)  # An unknown seed is never a duplicate of another run's.
        if match := re.search(r"(?<![A-Z])(DQN|DDPG|TD3|TD7|SAC)(?![A-Z])", run.name.upper()):
            run.algorithm = match[1]
