"""What every figure shares: its subplots, line styles and legends, and how it is saved."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from .errors import InputError
from .groups import RunGroup
from .output import warn, warn_missing_glyphs, write_atomically

Style = dict[str, Any]

# Okabe and Ito's palette, which is safe for colour-blind readers.
ALGORITHM_COLORS = {
    "DQN": "#0072B2",
    "Double DQN": "#D55E00",
    "DDPG": "#009E73",
    "TD3": "#CC79A7",
    "TD7": "#E69F00",
    "SAC": "#56B4E9",
}
BLACK = "#000000"
GRAY = "#999999"
MARKERS: list[Style] = [{}, *({"marker": marker, "markevery": 0.15, "markersize": 4} for marker in "os^xD")]
RESERVED_LEGEND_LINES = 4  # Each further line of a subplot's legend makes the figure taller.
LEGEND_LINE_INCHES = 0.19
MAX_LEGEND_COLUMNS = 6
mpl.rcParams.update(
    {
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "savefig.dpi": 150,
        "pdf.fonttype": 42,
    }
)


def create_subplots(
    count: int, column_count: int = 2, subplot_size: tuple[float, float] = (4.8, 4.4)
) -> tuple[Figure, list[Axes]]:
    column_count = min(count, column_count)
    row_count = math.ceil(count / column_count)
    width = 6.5 if count == 1 else subplot_size[0] * column_count
    figure = Figure((width, subplot_size[1] * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def assign_styles(groups: list[RunGroup]) -> dict[str, Style]:
    """By label. An algorithm's first group has its colour; the others get colours that no algorithm here has."""
    algorithms = {group.algorithm for group in groups}
    free_colors = [BLACK, *(color for name, color in ALGORITHM_COLORS.items() if name not in algorithms), GRAY]
    free_styles = [
        {"color": color, "linestyle": linestyle} | marker
        for marker, linestyle, color in product(MARKERS, ["-", "-.", ":"], free_colors)
    ]
    unused_colors = dict(ALGORITHM_COLORS)
    styles: dict[str, Style] = {}
    for group in groups:
        if group.label in styles:
            continue
        if group.algorithm in unused_colors:
            style = {"color": unused_colors.pop(group.algorithm), "linestyle": "-"}
        elif free_styles:
            style = free_styles.pop(0)
        else:
            raise InputError(
                f"a figure has line styles for {len(styles)} configurations, and there are {len(groups)}. "
                "Name fewer runs, use `table`, or write a .csv file."
            )
        styles[group.label] = style | {"linestyle": "--"} if group.is_published else style
    return styles


def set_legend_labels(legend: Legend, labels: list[str], width: int = 50) -> None:
    """Labels are set after the legend is built, because matplotlib hides one that starts with an underscore."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(textwrap.fill(label, width, break_on_hyphens=False))


def add_legend(axes: Axes) -> None:
    """Below the subplot, where it hides no curve. Each line's gid is its label."""
    if lines := [line for line in axes.lines if line.get_gid()]:
        legend = axes.legend(
            lines, ["."] * len(lines), fontsize=9, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.16)
        )
        set_legend_labels(legend, [str(line.get_gid()) for line in lines])


def add_shared_legend(figure: Figure, styles: dict[str, Style], title: str = "") -> float:
    """One legend below all subplots, in as many columns as fit. Return its height in inches."""
    handles = [Line2D([], [], **style) for style in styles.values()]
    line_length = int(figure.get_figwidth() * 13)  # characters
    for column_count in range(min(len(handles), MAX_LEGEND_COLUMNS), 0, -1):
        legend = figure.legend(
            handles,
            ["."] * len(handles),
            loc="outside lower center",
            ncols=column_count,
            fontsize=9,
            frameon=False,
            title=textwrap.fill(title, line_length),
            title_fontsize=8,
        )
        set_legend_labels(legend, list(styles), max(10, min(50, line_length - 10)))
        with warnings.catch_warnings(action="ignore"):  # save_figure reports missing glyphs.
            extent = legend.get_window_extent()
        if extent.width <= figure.bbox.width or column_count == 1:
            break
        legend.remove()
    return extent.height / figure.dpi


def resize_for_legends(figure: Figure) -> None:
    extra_lines: Counter[int] = Counter()  # by row of subplots
    for axes in figure.axes:
        if (legend := axes.get_legend()) and (spec := axes.get_subplotspec()):
            line_count = sum(text.get_text().count("\n") + 1 for text in legend.get_texts())
            row = spec.rowspan.start
            extra_lines[row] = max(extra_lines[row], line_count - RESERVED_LEGEND_LINES)
            if line_count > RESERVED_LEGEND_LINES:  # An offset in axes coordinates would shrink with the subplot.
                legend.set_bbox_to_anchor((0.5, 0), offset_copy(axes.transAxes, figure, y=-0.45))
    figure.set_figheight(figure.get_figheight() + LEGEND_LINE_INCHES * extra_lines.total())


def save_figure(figure: Figure, path: Path) -> None:
    resize_for_legends(figure)
    content = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure.savefig(content, format=path.suffix[1:].lower())
    write_atomically(path, content.getvalue())
    missing_glyphs = []
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        if glyph := re.match(r"Glyph (\d+)", message):
            missing_glyphs.append(chr(int(glyph[1])))
        else:
            warn(f"{path}: {message}")
    warn_missing_glyphs(missing_glyphs, path)
