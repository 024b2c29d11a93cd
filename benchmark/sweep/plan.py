"""Turn the sweeps of sweep.sh and the command-line options into jobs."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from benchmark.sweep import scripts
from benchmark.sweep.grid import GridAxis, expand_grid, parse_axes
from benchmark.sweep.jobs import Job
from plots.errors import InputError
from plots.flags import to_argv

SMOKE_FLAGS = to_argv(
    {
        "total_timesteps": 1000,
        "learning_starts": 900,
        "buffer_size": 1000,
        "batch_size": 16,
        "eval_frequency": 500,
        "eval_episodes": 1,
        "compile": False,
    }
)
SMOKE_EVALUATION_EPISODES = 5


@dataclass
class JobTemplate:
    """One `train` line of sweep.sh, whose variables the fields are named after; or one script after `run`."""

    script: str
    name: str = ""
    flags: list[str] = field(default_factory=list)
    seeds: str = ""
    vary: str = ""
    evaluate: str = ""
    best_of: str = ""
    default_suffix: str = ""
    is_user_script: bool = False

    @property
    def accepts_grid(self) -> bool:
        return bool(self.vary) or self.is_user_script


def parse_sweeps(entries: list[str]) -> dict[str, list[JobTemplate]]:
    """Each entry is FIELD=VALUE. `sweep` starts a sweep, `script` starts a template, and `flag` adds an argument."""
    sweeps: dict[str, list[JobTemplate]] = {}
    templates: list[JobTemplate] = []
    for entry in entries:
        name, _, value = entry.partition("=")
        if name == "sweep":
            templates = sweeps[value] = []
        elif name == "script":
            templates.append(JobTemplate(value))
        elif name == "flag":
            templates[-1].flags.append(value)
        else:
            setattr(templates[-1], name, value)
    return sweeps


def select_templates(sweeps: dict[str, list[JobTemplate]], options: argparse.Namespace) -> list[JobTemplate]:
    user_templates = []
    for script in options.scripts:
        path = Path(script).expanduser()
        location = str(path.absolute()) if path.is_file() else script
        user_templates.append(JobTemplate(location, path.stem, is_user_script=True))
    return [template for name in options.sweeps for template in sweeps.get(name, user_templates)]


def filter_axes(axes: list[GridAxis], template: JobTemplate) -> list[GridAxis]:
    """The axes whose flag the template's script has. One that cannot be imported fails later, in its own run."""
    if not axes:
        return []
    flag_names = scripts.get_flag_names(scripts.locate_script(template.script))
    return [axis for axis in axes if flag_names is None or axis.field_name in flag_names]


def check_grid(axes: list[GridAxis], templates: list[JobTemplate], options: argparse.Namespace) -> None:
    grid_templates = [template for template in templates if template.accepts_grid]
    if (axes or options.env_ids) and not grid_templates:
        raise InputError("--vary and --env-ids are for q3 and run. To set a flag of every run, put it after a lone --.")
    for axis in axes:
        if not any(filter_axes([axis], template) for template in grid_templates):
            script_names = ", ".join(dict.fromkeys(Path(template.script).name for template in grid_templates))
            raise InputError(f"--vary names --{axis.flag}, which is not a flag of {script_names}.")


def expand_template(template: JobTemplate, axes: list[GridAxis], options: argparse.Namespace) -> Iterator[Job]:
    env_ids = [""]
    points = expand_grid([])
    if template.accepts_grid:
        env_ids = options.env_ids or env_ids
        default_axes = parse_axes([template.vary] if template.vary else [])
        points = expand_grid(filter_axes(axes, template) if axes else default_axes)
    seeds = options.seeds or (["1"] if options.smoke else (template.seeds or "1 2 3").split())
    evaluation_episodes = int(template.evaluate or 0)
    if options.smoke:
        evaluation_episodes = min(evaluation_episodes, SMOKE_EVALUATION_EPISODES)
    for env_id, (index, point), seed in product(env_ids, enumerate(points, start=1), seeds):
        if template.is_user_script:
            name = template.name + point.name
        else:
            name = template.name.replace("@index", str(index)).replace("@seed", seed)
        if options.only and options.only not in name:
            continue
        flags = [*template.flags, *(["--env-id", env_id] if env_id else []), *point.argv]
        flags += [*(SMOKE_FLAGS if options.smoke else []), *options.extra_flags]
        yield Job(
            script=scripts.locate_script(template.script),
            exp_name=name,
            seed=seed,
            runs_dir=options.runs_dir,
            flags=flags,
            best_of=template.best_of,
            default_suffix=template.default_suffix,
            evaluation_episodes=evaluation_episodes,
        )


def plan_jobs(sweeps: dict[str, list[JobTemplate]], options: argparse.Namespace) -> list[Job]:
    templates = select_templates(sweeps, options)
    axes = parse_axes(options.vary)
    check_grid(axes, templates, options)
    jobs: dict[tuple[Path, str], Job] = {}
    for template in templates:
        for job in expand_template(template, axes, options):
            # A duplicate is dropped, however its flags are spelled.
            jobs.setdefault((job.script, json.dumps(job.args or job.argv, sort_keys=True)), job)
    if options.only and not jobs:
        raise InputError(f"no run has {options.only} in its name. --dry-run without --only lists the runs.")
    return list(jobs.values())
