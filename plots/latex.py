"""Final scores as a booktabs table, with a column per method and a row per environment."""

import re

import numpy as np

from .groups import RunGroup, partition_by_length
from .scores import describe_score, get_final_scores
from .statistics import compute_confidence_interval, format_number

# The default font encoding prints <, > and | as other glyphs. After \\, a [ or * would be read as its argument.
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


def escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped)  # A flag's two hyphens would become an en dash.


def format_latex_number(value: float) -> str:
    return re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", format_number(value))


def format_latex_cell(scores: list[float]) -> str:
    estimate = compute_confidence_interval(scores)
    if np.isnan(estimate.value):
        return "--"
    half_width = rf" \pm {format_latex_number(estimate.high - estimate.value)}" if estimate.has_interval else ""
    return f"${format_latex_number(estimate.value)}{half_width}$ ({len(scores)})"


def format_latex_table(groups: list[RunGroup], tag: str) -> str:
    """An environment has a row for each run length, so that the scores in a row are comparable."""
    labels = list(dict.fromkeys(group.label for group in groups))
    rows = []
    for env in dict.fromkeys(group.env for group in groups):
        for steps, row_groups in partition_by_length([group for group in groups if group.env == env]).items():
            scores = {group.label: get_final_scores(group, tag) for group in row_groups}
            cells = [format_latex_cell(scores.get(label, [])) for label in labels]
            rows.append([escape_latex(env) or "--", f"{steps:,}", *cells])
    header = ["Environment", "Steps", *map(escape_latex, labels)]
    lines = [
        r"% Requires \usepackage{booktabs}.",
        f"% Score: {' '.join(describe_score(tag).split())}.",
        "% Each cell: the mean over seeds, the half-width of its 95% Student's t interval, and (the seed count).",
        rf"\begin{{tabular}}{{lr{'r' * len(labels)}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
