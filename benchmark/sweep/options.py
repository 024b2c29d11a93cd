"""The command line of sweep.sh."""

import argparse
import shlex

USAGE = """sweep.sh {sweeps} ... [OPTIONS] [-- FLAGS FOR EVERY RUN]
       sweep.sh run SCRIPT... [OPTIONS] [-- FLAGS FOR EVERY RUN]"""
# argparse would read the value of --sbatch --mem=3G or --vary --gamma as another option.
DASHED_VALUE_OPTIONS = ("--sbatch", "--vary", "--only")


def split_list(text: str) -> list[str]:
    if not (items := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("needs a value")
    return items


def parse_seeds(text: str) -> list[str]:
    if not all(map(str.isdecimal, split_list(text))):
        raise argparse.ArgumentTypeError(f'takes non-negative integers, as in --seeds "1 2 3", not {text!r}')
    return [str(int(seed)) for seed in split_list(text)]


def parse_non_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("needs a value")
    return text


def build_parser(sweep_names: list[str]) -> argparse.ArgumentParser:
    usage = USAGE.format(sweeps="|".join(sweep_names))
    parser = argparse.ArgumentParser("sweep.sh", usage, allow_abbrev=False)
    parser.add_argument("targets", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=parse_seeds, metavar='"1 2 3"', help="the seeds of every configuration")
    parser.add_argument(
        "--only",
        type=parse_non_empty,
        metavar="TEXT",
        help='only the runs with this in their name, as in "no_twin"; the tuned run of q5 and q7 is "best"',
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="parallel runs; by default, what cores and memory allow")
    parser.add_argument("--runs-dir", type=parse_non_empty, default="runs", metavar="DIR", help="by default, runs")
    parser.add_argument("--env-ids", type=split_list, metavar='"ID..."', help="environments for q3 and run")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar='"FLAG VALUE..."',
        help='a flag and its values for q3 and run, as in "n-step 1 3", "hidden-sizes 64,64 256,256" or '
        "'env-kwargs {\"gravity\": -5} {}'; repeat it for a grid",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and a rough total time")
    parser.add_argument("--smoke", action="store_true", help="minimal lengths, one seed")
    parser.add_argument("--slurm", action="store_true", help="submit the runs to Slurm as a job array")
    parser.add_argument(
        "--sbatch",
        type=shlex.split,
        action="extend",
        default=[],
        metavar='"OPTIONS"',
        help='your own sbatch options, as in "--partition=gpu --gpus=1 --time=2:00:00"',
    )
    return parser


def attach_dashed_values(argv: list[str]) -> list[str]:
    attached: list[str] = []
    for argument in argv:
        if attached and attached[-1] in DASHED_VALUE_OPTIONS:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def parse_options(argv: list[str], sweep_names: list[str]) -> argparse.Namespace:
    """The options, with `sweeps`, the `scripts` after run, and the `extra_flags` after a lone --."""
    parser = build_parser(sweep_names)
    separator_index = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_intermixed_args(attach_dashed_values(argv[:separator_index]))
    if unknown:
        parser.error(f"unknown option {unknown[0]}. Flags for the training scripts go after a lone --.")
    options.extra_flags = argv[separator_index + 1 :]
    options.sweeps = []
    options.scripts = []
    for target in options.targets:
        if target in [*sweep_names, "run"]:
            options.sweeps.append(target)
        elif "run" in options.sweeps and target.endswith(".py"):
            options.scripts.append(target)
        else:
            parser.error(f'{target} is neither a sweep nor a script after run. Put lists in quotes: --seeds "1 2 3".')
    if not options.sweeps:
        parser.error("name a sweep, or run and a script")
    if "run" in options.sweeps and not options.scripts:
        parser.error("name a script after run, as in: sweep.sh run dqn_lunar.py my_dqn.py")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if options.sbatch and not options.slurm:
        parser.error("--sbatch needs --slurm")
    return options
