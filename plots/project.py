"""The project's own files, in a checkout or installed. No other module of plots looks outside the package."""

import re
import tomllib
from importlib import metadata
from importlib.util import find_spec
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from .errors import InputError

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED_DIRECTORY = ROOT / "benchmark" / "results"
ENTRY_POINTS = ["plots/__main__.py", "benchmark/sweep/__main__.py"]
DATA_FILES = ["plots/report/template.typ", "benchmark/sweep.sh", "pyproject.toml"]
TOOLS_PACKAGE = "offpolicy_tools"


def read_pyproject() -> dict[str, Any]:
    """Empty where the project is installed, in which case the distribution's metadata is used."""
    path = ROOT / "pyproject.toml"
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def get_distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("offpolicy")
    except metadata.PackageNotFoundError:
        raise InputError(f"{ROOT} lacks pyproject.toml, which lists the scripts. Restore it.") from None


def find_top_level_files() -> list[Path]:
    """The top-level modules, and the licence."""
    if pyproject := read_pyproject():
        return [ROOT / f"{name}.py" for name in pyproject["tool"]["setuptools"]["py-modules"]] + [ROOT / "LICENSE"]
    files = [file for file in get_distribution().files or [] if re.fullmatch(r"\w+\.py|.*/LICENSE", file.as_posix())]
    return [Path(file.locate()) for file in files]


def find_tools_files() -> dict[str, Path]:
    """All of its modules, since the scripts import them lazily."""
    directory = ROOT / TOOLS_PACKAGE
    if not read_pyproject() and (spec := find_spec(TOOLS_PACKAGE)) and spec.origin:
        directory = Path(spec.origin).parent
    return {path.relative_to(directory.parent).as_posix(): path for path in sorted(directory.rglob("*.py"))}


def get_requirements() -> list[str]:
    if pyproject := read_pyproject():
        return pyproject["project"]["dependencies"]
    return [line for line in get_distribution().requires or [] if "extra ==" not in line]


def find_code_files() -> dict[str, Path]:
    """The scripts, their tools, and what the entry points import, which leaves out a user's stray files."""
    finder = ModuleFinder([str(ROOT)])
    for entry_point in ENTRY_POINTS:
        if (ROOT / entry_point).exists():
            finder.import_hook(entry_point.removesuffix(".py").replace("/", "."))
    imported = [Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])]
    files = {path.name: path for path in find_top_level_files()} | find_tools_files()
    files |= {path.relative_to(ROOT).as_posix(): path for path in sorted(imported)}
    files |= {name: ROOT / name for name in DATA_FILES}
    return {name: path for name, path in files.items() if path.exists()}
