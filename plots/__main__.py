"""Draw curves, tables and the report from runs. RUNS is a run directory, a directory of runs, or a CSV log."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .aggregate import write_aggregate
from .condense import write_condensed
from .curves import BAND_DESCRIPTIONS, X_LABELS, CurveOptions, write_curves
from .errors import InputError
from .groups import get_runs, group_runs, truncate_runs
from .labels import apply_user_labels
from .published import add_published_groups
from .readers.csv_logs import ColumnNames
from .readers.discovery import read_runs
from .report.bundle import write_bundle
from .report.pdf import DEFAULT_TITLE, write_report
from .table import write_table


def make_path_parser(*suffixes: str) -> Callable[[str], Path]:
    def parse_path(text: str) -> Path:
        if suffixes and Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        return Path(text).expanduser()

    return parse_path


def make_number_parser(is_valid: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        with suppress(ValueError):
            if is_valid(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"{text} must be {expected}")

    return parse_number


def make_count_parser(expected: str) -> Callable[[str], int]:
    parse_number = make_number_parser(lambda value: value > 0 and value.is_integer(), expected)
    return lambda text: int(parse_number(text))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m plots", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("runs", nargs="+", type=Path, metavar="RUNS")
        command.set_defaults(label=[], until=None, step_column="", value_column="", reference_scores=None)
        return command

    parse_figure_path = make_path_parser(".png", ".pdf", ".svg", ".csv")
    curves = add_command("curves", "a tag's mean over seeds, with a panel per environment")
    curves.add_argument("--out", required=True, type=parse_figure_path, help="a PNG, PDF, SVG or CSV file")
    curves.add_argument("--tag", help="by default the 100-episode mean, or else charts/episodic_return")
    curves.add_argument(
        "--smooth",
        type=make_number_parser(lambda value: 0 <= value < 1e9, "a weight such as 0.9, or a point count such as 20"),
        default=0,
        help="points to average, or a weight below 1",
    )
    curves.add_argument("--x-axis", choices=list(X_LABELS), default="steps", help="time is wall-clock seconds")
    curves.add_argument(
        "--band",
        choices=list(BAND_DESCRIPTIONS),
        default="range",
        help="lowest to highest seed (default), 95%% confidence interval, or one standard deviation",
    )
    curves.add_argument(
        "--size",
        nargs=2,
        type=make_number_parser(lambda value: 1 <= value <= 100, "a length in inches, from 1 to 100"),
        metavar=("WIDTH", "HEIGHT"),
        help="of the entire figure, in inches",
    )
    curves.add_argument("--columns", type=make_count_parser("a positive integer"), default=2, help="panels per row")

    table = add_command("table", "final scores with intervals, and steps and seconds to solve")
    table.add_argument("--tag", help="score this tag instead of the training and evaluation returns")
    table.add_argument("--baseline", metavar="NAME", help="also show each difference from this configuration")
    table.add_argument("--goal", type=float, help="the 100-episode mean that counts as solved")
    table.add_argument(
        "--out",
        nargs="+",
        action="extend",
        default=[],
        type=make_path_parser(".md", ".csv", ".tex"),
        help="Markdown, CSV or LaTeX files",
    )

    aggregate = add_command("aggregate", "interquartile means, performance profiles and probabilities of improvement")
    aggregate.add_argument("--out", required=True, type=parse_figure_path, help="a PNG, PDF, SVG or CSV file")
    aggregate.add_argument("--tag", help="by default the evaluation return, or else the training return")
    aggregate.add_argument("--baseline", metavar="NAME", help="compare each method with this one, not with every other")
    aggregate.add_argument(
        "--reference-scores",
        type=make_path_parser(),
        metavar="CSV",
        help="columns env_id, low and high: the scores that become 0 and 1; by default the lowest and highest run",
    )

    report = add_command("report", "a figure per question, and report.pdf")
    report.add_argument("--out", default="report", type=make_path_parser(), metavar="DIR")
    report.add_argument("--title", default=DEFAULT_TITLE)
    report.add_argument("--author", default="")

    bundle = add_command("bundle", "code, logs and the commands that reproduce them")
    bundle.add_argument("--out", default="submit.zip", type=make_path_parser(".zip"))

    condense = add_command("condense", "small copies of runs, and summary.csv")
    condense.add_argument("--out", required=True, type=make_path_parser())
    condense.add_argument("--unfinished", action="store_true", help="also copy the curves of unfinished runs")

    for command in curves, table, aggregate:
        command.add_argument("--label", nargs="+", action="extend", help="NAME=TEXT, or a plain text for each RUNS")
        command.add_argument(
            "--until",
            type=make_count_parser("a number of steps, such as 300000 or 3e5"),
            metavar="STEPS",
            help="ignore what was logged after this step",
        )
    for command in curves, table, aggregate, bundle:
        command.add_argument("--step-column", metavar="NAME", help="the environment steps of a CSV log")
        command.add_argument("--value-column", metavar="NAME", help="the values of a CSV log")
    for command in curves, report:
        command.add_argument("--published", action="store_true", help="draw the published runs beside yours")
    return parser


def check_outputs(output_paths: list[Path], input_paths: list[Path]) -> None:
    for path in output_paths:
        if path.is_file() and any(map(path.samefile, input_paths)):
            raise InputError(f"{path} is one of the inputs. Give --out another name.")


def run_command(args: argparse.Namespace) -> None:
    columns = ColumnNames(args.step_column, args.value_column)
    runs_by_root = read_runs(args.runs, columns)
    runs = [run for root_runs in runs_by_root for run in root_runs]
    input_paths = [path for run in runs for path in run.log_files]
    input_paths += [args.reference_scores] if args.reference_scores else []
    check_outputs(args.out if args.command == "table" else [args.out], input_paths)
    if args.command == "condense":
        write_condensed(runs, args.out, args.unfinished)
        return
    groups = apply_user_labels(group_runs(runs), args.label, runs_by_root)
    if args.until and not any(run.curves for run in get_runs(truncate_runs(groups, args.until))):
        raise InputError(f"these runs logged nothing by step {args.until:,}. Give --until a later step.")
    if args.command == "curves" and args.published:
        groups = add_published_groups(groups)
    groups = truncate_runs(groups, args.until)
    match args.command:
        case "curves":
            options = CurveOptions(args.smooth, args.x_axis, args.band, args.size, args.columns)
            write_curves(groups, args.tag, options, args.out)
            print(f"Wrote {args.out}")
        case "table":
            write_table(groups, args.tag, args.baseline, args.goal, args.out)
        case "aggregate":
            write_aggregate(groups, args.tag, args.reference_scores, args.baseline, args.out)
            print(f"Wrote {args.out}")
        case "report":
            write_report(groups, args.out, args.published, args.title, args.author)
        case "bundle":
            write_bundle(groups, columns, args.out)


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        run_command(args)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    except BrokenPipeError:  # A reader such as `head` closed stdout.
        raise SystemExit(1) from None
    except OSError as error:
        raise SystemExit(f"Error: {error}. Check that path, or give another --out.") from None


if __name__ == "__main__":
    main()
