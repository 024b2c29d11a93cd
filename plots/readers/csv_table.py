"""Parse the cells of a CSV file, as its program wrote it or as a spreadsheet saved it again."""

import csv
import io
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from ..errors import InputError
from ..output import read_text, warn

MISSING_VALUE_PATTERN = r"[+-]?(nan|inf|infinity)|#?n/?a|null|none"
# 1,234 could be either a thousand or one. A number such as 12,5 decides it for the entire file.
DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?(0,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,}))([eE][+-]?\d+)?")
MAX_PREAMBLE_LINES = 50


def find_header(text: str, is_header: Callable[[set[str]], bool]) -> tuple[int, str] | None:
    """The index and separator of the first line whose lower-case cells satisfy `is_header`."""
    for index, line in enumerate(islice(io.StringIO(text), MAX_PREAMBLE_LINES)):
        for separator in ",;\t":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = {cell.strip().lower() for cell in cells}
            if len(names) > 1 and is_header(names):
                return index, separator
    return None


class CsvTable:
    """A file's cells, by lower-case column name and line number."""

    def __init__(self, path: Path, is_header: Callable[[set[str]], bool], header_help: str) -> None:
        self.path = path
        text = read_text(path)
        try:
            header = find_header(text, is_header)
            if not header:
                first_line = text.strip().partition("\n")[0][:200]
                self.reject(f"{header_help}. Its first line is {first_line!r}")
            names, rows = self.parse_rows(text, *header)
        except csv.Error as error:
            self.reject(str(error))
        keys = [name.lower() for name in names]
        if duplicates := [name for name in names if name and keys.count(name.lower()) > 1]:
            self.reject(f"two columns are called {duplicates[0]}. Rename or remove one")
        self.preamble = "".join(islice(io.StringIO(text), header[0]))
        self.cells = pd.DataFrame(list(rows.values()), index=list(rows), columns=keys, dtype=str)
        self.names = {name.lower(): name for name in names if name}
        self.has_decimal_comma = any(
            "," in cell and DECIMAL_COMMA_PATTERN.fullmatch(cell) for row in rows.values() for cell in row
        )

    def parse_rows(self, text: str, header_index: int, separator: str) -> tuple[list[str], dict[int, list[str]]]:
        reader = csv.reader(islice(io.StringIO(text), header_index, None), delimiter=separator, skipinitialspace=True)
        names = [name.strip() for name in next(reader)]
        rows = {}
        for row in reader:
            line = header_index + reader.line_num
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                self.reject(f"line {line} has more cells than the header, as when a number holds a comma")
            if cells and cells[0].lower() in ("total", "sum", "average", "mean"):
                self.reject(f"line {line} is a spreadsheet's {cells[0]} row. Remove it")
            if any(cells):
                rows[line] = cells[: len(names)] + [""] * (len(names) - len(cells))
        return names, rows

    def reject(self, reason: str) -> NoReturn:
        raise InputError(f"cannot read {self.path}: {reason}.")

    def check_cells(self, is_invalid: pd.Series, column: str, expected: str) -> None:
        if is_invalid.any():
            line = is_invalid.idxmax()
            self.reject(
                f"line {line} has {self.cells[column][line]!r} under {self.names[column]}. It must be {expected}"
            )

    def parse_numbers(self, column: str) -> pd.Series:
        """A column's finite numbers. A column of text has none."""
        cells = self.cells[column][self.cells[column] != ""].str.replace("\N{MINUS SIGN}", "-")  # as pasted from a PDF
        normalized = cells.str.translate(str.maketrans(",.", ".,")) if self.has_decimal_comma else cells
        values = pd.to_numeric(normalized, errors="coerce").astype(float)
        unparsed = cells[~np.isfinite(values)]
        if unparsed.empty:
            return values
        if len(unparsed) == len(cells) and not unparsed.str.fullmatch(r"[+-]?\d[\d.,' ]*").all():
            return values[:0]
        example = "1234,5" if self.has_decimal_comma else "1234.5"
        is_missing = unparsed.str.fullmatch(MISSING_VALUE_PATTERN, case=False)
        self.check_cells(~is_missing, column, f"a plain number such as {example}")
        warn(
            f"In {self.path}, {self.names[column]} has no finite value on {len(unparsed)} lines, "
            f"from line {unparsed.index[0]}."
        )
        return values.drop(unparsed.index)

    def parse_required_numbers(self, column: str) -> pd.Series:
        values = self.parse_numbers(column).reindex(self.cells.index)
        self.check_cells(values.isna(), column, "a number")
        return values

    def parse_counts(self, column: str, lines: pd.Index) -> pd.Series:
        """A column of step counts, which must have a value on each of those lines."""
        values = self.parse_numbers(column).reindex(lines)
        has_thousands_separator = self.cells[column][lines].str.fullmatch(r"[1-9]\d{0,2}[.,]000")  # 5.000 is not 5.
        is_invalid = ~values.between(0, 2**53) | (values % 1 != 0) | has_thousands_separator
        self.check_cells(is_invalid, column, "an integer such as 5000")
        return values.astype(np.int64)
