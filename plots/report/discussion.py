"""Read discussion.md: the user's Markdown, under a marker such as [q1] or [q3 caption]."""

import re
from pathlib import Path

from ..output import escape_markdown, read_text, write_atomically
from .markdown import find_verbatim_lines
from .study import QUESTION_TITLES

DISCUSSION_FILE = "discussion.md"
INSTRUCTIONS = (
    "<!-- Write Markdown under each marker. A marker such as [q3 caption] replaces the caption of q3.png. "
    "A rebuild keeps this file. -->\n"
)
MARKER_PATTERN = rf"\s*\[\s*({'|'.join(QUESTION_TITLES)}|[\w-]+\s+caption)\s*\](.*)"
PLAIN_TEXT_FILE = "discussion.txt"  # the previous stored format
PLAIN_TEXT_INSTRUCTIONS = (
    "Write plain text under each heading. A blank line starts a paragraph. A rebuild keeps this file."
)


def find_markers(lines: list[str], ignored_indices: set[int]) -> dict[int, tuple[str, str]]:
    """By line index, each marker's lower-case key and any text after it.

    A sentence can also wrap so that a line starts with [q1]. So, of the lines that start with one key, the markers are
    those with the highest rank: alone on the line, and then after a blank line.
    """
    candidates = []
    for index, line in enumerate(lines):
        if index not in ignored_indices and (match := re.fullmatch(MARKER_PATTERN, line, re.IGNORECASE)):
            rank = not match[2].strip(), index == 0 or not lines[index - 1].strip()
            if any(rank):
                candidates.append((rank, index, " ".join(match[1].lower().split()), match[2]))
    best_ranks = {key: rank for rank, _, key, _ in sorted(candidates)}
    return {index: (key, rest) for rank, index, key, rest in candidates if rank == best_ranks[key]}


def migrate_plain_text(text: str) -> str:
    """Markdown that typesets as the plain text did: markers and lists stay, and everything else is escaped."""
    lines = text.replace(PLAIN_TEXT_INSTRUCTIONS, "").splitlines()
    markers = find_markers(lines, set())
    migrated, is_in_list = [], False
    for index, line in enumerate(lines):
        if index in markers:
            key, rest = markers[index]
            migrated.append(f"[{key}]{escape_markdown(rest)}")
        elif item := re.fullmatch(r"(\s*)([-*+•]|\d{1,3}[.)])\s+(.*)", line):
            bullet = item[2] if item[2][0].isdigit() else "-"
            migrated.append(f"{item[1] if is_in_list else ''}{bullet} {escape_markdown(item[3])}")
        else:
            migrated.append(escape_markdown(line.strip()))  # Indented text would become a code block.
        is_in_list = index not in markers and bool(item or (is_in_list and line.strip()))
    return "\n".join(migrated) + "\n"


def create_discussion(path: Path) -> None:
    plain_text_path = path.with_name(PLAIN_TEXT_FILE)
    if plain_text_path.exists():
        body = migrate_plain_text(read_text(plain_text_path))
        print(f"Converted {plain_text_path} to {path}, which the report reads from now on.")
    else:
        body = "".join(f"\n[{question}]\n" for question in QUESTION_TITLES)
    write_atomically(path, (INSTRUCTIONS + body).encode())


def read_discussion(path: Path) -> dict[str, str]:
    """The non-empty Markdown under each marker. Text above the first, with the key "", opens the report."""
    if not path.exists():
        create_discussion(path)
    text = re.sub(r"(?ms)^<!--.*?-->", "", read_text(path))
    lines = text.split("\n")
    markers = find_markers(lines, find_verbatim_lines(text))
    sections: dict[str, list[str]] = {"": []}
    key = ""
    for index, line in enumerate(lines):
        if index in markers:
            key, rest = markers[index]
            sections.setdefault(key, []).extend(["", rest.strip()])
        else:
            sections[key].append(line)
    return {key: "\n".join(body).strip("\n") for key, body in sections.items() if "".join(body).strip()}
