"""The zip to hand in: the code, the logs, and the commands that reproduce the runs and figures."""

import io
import json
import re
import shlex
import zipfile
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

from ..errors import InputError
from ..groups import RunGroup, exclude_smoke_runs, filter_finished_runs, get_runs
from ..output import write_atomically
from ..portable import read_portable_metadata
from ..project import find_code_files, get_requirements
from ..readers.csv_logs import ColumnNames
from ..readers.events import is_event_file, remove_text_summaries
from ..runs import Run
from .reproduce import collect_code_files, format_reproduce_script
from .study import get_question

MAX_BUNDLE_BYTES = 15_000_000
README = """# Code and logs

`data/` has each run's logs, with its flags in `config.json`. `as_run/` has each script, and the Python files of any
environment of the author's, as they were run. Each directory there is named by the start of a hash in that config's
`code`, or else of its `script_hash`.

Install the dependencies with `pip install -r requirements.txt`, and run the commands from this directory.
On Python 3.14, training on LunarLander also requires `g++` and
`pip install swig setuptools && pip install --no-build-isolation box2d-py`.

## Draw the figures

```sh
{figure_commands}
```
"""
README_TRAINING = """
## Train the runs again

`reproduce.sh` has the commands of each run. Equal results need the same hardware and library versions.

```sh
bash reproduce.sh
{figure_commands}
```
"""


def assign_data_names(runs: list[Run]) -> dict[Path, str]:
    """A unique directory name for each native run, which starts with its exp_name and is legal on Windows."""
    names: dict[Path, str] = {}
    used_names: set[str] = set()
    for run in runs:
        name = re.sub(
            r'[<>:"/\\|?*\x00-\x1f]', "-", f"{run.flags['exp_name']}__{run.env}__{run.seed}__{run.start_time}"
        )
        candidates = (name if copy_number == 1 else f"{name}-{copy_number}" for copy_number in count(1))
        names[run.path] = next(candidate for candidate in candidates if candidate.lower() not in used_names)
        used_names.add(names[run.path].lower())
    return names


def get_external_directory(run: Run, naming_roots: list[Path]) -> str:
    """It keeps the part of the path that gives the run's name, seed and environment."""
    assert run.naming_root
    if run.naming_root not in naming_roots:
        naming_roots.append(run.naming_root)
    relative_directory = run.log_files[0].parent.relative_to(run.naming_root)
    return Path(f"data/external-{naming_roots.index(run.naming_root) + 1}", relative_directory).as_posix()


def collect_data_files(run: Run) -> dict[str, bytes]:
    files = {}
    for index, path in enumerate(run.log_files):
        if is_event_file(path):
            # The file's name holds the host's, and a native run's text summary of its flags holds local paths.
            content = remove_text_summaries(path.read_bytes()) if run.config else path.read_bytes()
            files[f"events.out.tfevents.{index:05}"] = content
        else:
            files[path.name] = path.read_bytes()
    if run.config:
        for name, metadata in read_portable_metadata(run.path).items():
            files[name] = json.dumps(metadata, indent=2).encode()
    return files


def format_figure_commands(groups: list[RunGroup], inputs: list[str], output_directory: str) -> str:
    """`inputs` starts with the directory that holds the native runs, if there are any."""
    report_groups = list(filter(get_question, filter_finished_runs(groups)))
    commands = []
    if report_groups:
        commands.append(["report", inputs[0], "--out", output_directory])
    if len(report_groups) < len(groups):
        commands.append(["curves", *inputs, "--out", f"{output_directory}/curves.png"])
    return "\n".join(f"python -m plots {shlex.join(command)}" for command in commands)


def format_readme(groups: list[RunGroup], csv_files: list[str], columns: ColumnNames) -> str:
    inputs = ["data"] if any(run.path.is_dir() for run in get_runs(groups)) else []
    inputs += csv_files
    inputs += [f"--{kind}-column={name}" for kind, name in columns._asdict().items() if name]
    readme = README.format(figure_commands=format_figure_commands(groups, inputs, "report"))
    if native_groups := [group for group in groups if group.runs[0].config]:
        readme += README_TRAINING.format(figure_commands=format_figure_commands(native_groups, ["runs"], "reproduced"))
    return readme


def format_listing(names: list[str]) -> str:
    names_by_directory = defaultdict(list)
    for name in names:
        directory, _, file_name = name.rpartition("/")
        names_by_directory[directory or "."].append(file_name)
    return "\n".join(f"{directory}/: {', '.join(files)}" for directory, files in names_by_directory.items())


def compress_bundle(files: dict[str, bytes], labels_by_file: dict[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
            archive.getinfo(name).external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
    if content.tell() >= MAX_BUNDLE_BYTES:
        sizes: Counter[str] = Counter()
        for entry in archive.infolist():
            sizes[labels_by_file.get(entry.filename, "the code")] += entry.compress_size
        largest = ", ".join(f"{label} ({size / 1e6:.1f} MB)" for label, size in sizes.most_common(5))
        raise InputError(
            f"the zip would be {content.tell() / 1e6:.1f} MB, and must be under {MAX_BUNDLE_BYTES / 1e6:g}. "
            f"The largest are {largest}. Name fewer runs, or bundle the copies that `python -m plots condense` writes."
        )
    return content.getvalue()


def write_bundle(groups: list[RunGroup], columns: ColumnNames, path: Path) -> None:
    groups = exclude_smoke_runs(groups)
    native_runs = [run for run in get_runs(groups) if run.config]
    data_names = assign_data_names(native_runs)
    files = {name: source.read_bytes() for name, source in find_code_files().items()}
    files["requirements.txt"] = "".join(f"{line}\n" for line in get_requirements()).encode()
    labels_by_file: dict[str, str] = {}
    naming_roots: list[Path] = []
    csv_files: set[str] = set()
    for group in groups:
        for run in group.runs:
            directory = f"data/{data_names[run.path]}" if run.config else get_external_directory(run, naming_roots)
            data_files = {f"{directory}/{name}": content for name, content in collect_data_files(run).items()}
            files |= data_files | (collect_code_files(run) if run.config else {})
            labels_by_file |= dict.fromkeys(data_files, group.label)
            if run.path.is_file():
                csv_files.add(f"{directory}/{run.path.name}")
    files["README.md"] = format_readme(groups, sorted(csv_files), columns).encode()
    if native_runs:
        files["reproduce.sh"] = format_reproduce_script(native_runs, data_names, files).encode()
    content = compress_bundle(files, labels_by_file)
    write_atomically(path, content)
    print(format_listing(list(files)))
    print(f"Wrote {path} with those files: {len(get_runs(groups))} runs, {len(content) / 1e6:.1f} MB.")
