"""Messages and files. User text is escaped for each format, and a failed write leaves the previous file intact."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from .errors import InputError


def warn(message: str) -> None:
    print(message, file=sys.stderr)


def warn_missing_glyphs(characters: Iterable[str], path: Path) -> None:
    if listed := ", ".join(f"{character} (U+{ord(character):04X})" for character in sorted(set(characters))):
        warn(f"No font has a glyph for {listed}, so {path} shows a box for each. Use other characters.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_formula(cell: object) -> object:
    """A spreadsheet would evaluate a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_atomically(path, table.map(escape_formula).to_csv(index=False).encode())


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]$#~&])", r"\\\1", text)


def format_markdown_table(table: pd.DataFrame) -> str:
    def format_row(cells: list[object]) -> str:
        texts = (escape_markdown(" ".join(str(cell).split())) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    header = format_row(list(table.columns)) + "|---" * table.shape[1] + "|\n"
    return header + "".join(map(format_row, table.to_numpy().tolist()))
