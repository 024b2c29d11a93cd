"""Parse --vary, and expand several of them into a grid."""

import re
from itertools import product
from typing import NamedTuple

from plots.errors import InputError

TOKEN_PATTERN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)  # a string, or one character


class GridAxis(NamedTuple):
    flag: str  # with hyphens, and without the leading two
    values: list[str]

    @property
    def field_name(self) -> str:
        return self.flag.removeprefix("no-").replace("-", "_")


class GridPoint(NamedTuple):
    name: str  # as in _gamma0.9_n-step3
    argv: list[str]


def split_values(text: str) -> list[str]:
    """Split at white space, except inside a JSON object, a list or a string."""
    values, depth = [""], 0
    for token in TOKEN_PATTERN.findall(text):
        if token == '"' or depth < 0:
            break
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token.isspace() and depth == 0:
            values.append("")
        else:
            values[-1] += token
    else:
        if depth == 0:
            return [value.removesuffix(",") for value in values if value.removesuffix(",")]
    raise InputError(f"in --vary {text!r}, the brackets or quotes do not match.")


def parse_axes(texts: list[str]) -> list[GridAxis]:
    axes: list[GridAxis] = []
    for text in texts:
        items = split_values(text)
        if len(items) < 2:
            raise InputError(f'--vary {text!r} needs a flag and its values, as in --vary "gamma 0.9 0.99".')
        axis = GridAxis(items[0].removeprefix("--").replace("_", "-"), items[1:])
        if any(axis.field_name == other.field_name for other in axes):
            raise InputError(f"--vary names {axis.flag} twice. List all of its values in one --vary.")
        axes.append(axis)
    return axes


def format_flag(flag: str, value: str) -> list[str]:
    if value.lower() == "true":
        return [f"--{flag}"]
    if value.lower() == "false":
        return [f"--{flag.removeprefix('no-')}" if flag.startswith("no-") else f"--no-{flag}"]
    if value.startswith("{"):
        return [f"--{flag}", value]
    return [f"--{flag}", *re.findall(r"[^\[\],\s]+", value)]


def expand_grid(axes: list[GridAxis]) -> list[GridPoint]:
    """Every combination of values. With no axes, that is one point with no flags."""
    points = []
    for values in product(*(axis.values for axis in axes)):
        pairs = [(axis.flag, value) for axis, value in zip(axes, values, strict=True)]
        name = "".join(f"_{flag}{value}" for flag, value in pairs)
        points.append(GridPoint(name, [argument for pair in pairs for argument in format_flag(*pair)]))
    return points
