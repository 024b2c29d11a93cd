"""One PDF with every question's figures, their captions and the user's discussion."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..figures import save_figure
from ..groups import RunGroup, get_runs
from ..output import warn, warn_missing_glyphs, write_atomically
from .captions import CaptionedFigure
from .discussion import DISCUSSION_FILE, read_discussion
from .markdown import MarkdownConverter
from .questions import build_figures
from .study import QUESTION_TITLES, Study

DEFAULT_TITLE = "Off-policy deep reinforcement learning"
FULL_WIDTH_INCHES = 9  # A figure of this width fills the line.
MAX_HEIGHT_INCHES = 11  # At that scale, a figure of this height leaves room on the page for its caption.


def import_typst() -> Any:
    try:
        import typst  # Only the report needs it, and Colab lacks it.
    except ImportError:
        raise InputError("the report needs typst. Run `pip install typst`, and build again.") from None
    return typst


def find_missing_glyphs(text: str) -> list[str]:
    """The characters that no font has. Typst silently sets a box for one, unless it is asked for PDF/A."""
    typst = import_typst()
    fonts = typst.Fonts()
    missing = []
    for character in set(text):
        if not character.isascii():
            probe = typst.Compiler(b"#sys.inputs.character", font_paths=fonts, sys_inputs={"character": character})
            try:
                probe.compile(pdf_standards=["a-2b"], timestamp=0)
            except typst.TypstError:
                missing.append(character)
    return missing


def save_report_figure(captioned: CaptionedFigure, output_directory: Path, build_directory: Path) -> dict[str, Any]:
    """Save the figure, and describe it to the template."""
    path = output_directory / f"{captioned.name}.png"
    save_figure(captioned.figure, path)
    shutil.copy(path, build_directory)
    width, height = captioned.figure.get_size_inches()
    return {
        "file": path.name,
        "width": min(1.0, width / FULL_WIDTH_INCHES * min(1.0, MAX_HEIGHT_INCHES / height)),
        "caption": captioned.caption,
        "flags_note": captioned.flags_note,
        "headings": list(captioned.table),
        "rows": list(zip(*captioned.table.values(), strict=True)),
    }


def build_content(study: Study, output_directory: Path, build_directory: Path) -> dict[str, Any]:
    discussion_path = output_directory / DISCUSSION_FILE
    converter = MarkdownConverter(discussion_path, build_directory)
    discussion = read_discussion(discussion_path)
    sections: list[dict[str, Any]] = []
    caption_keys = []
    for question, title in QUESTION_TITLES.items():
        figures = []
        for captioned in build_figures(question, study):
            caption_keys.append(f"{captioned.name} caption")
            figure = save_report_figure(captioned, output_directory, build_directory)
            figure["user_caption"] = converter.convert(discussion.pop(caption_keys[-1].lower(), ""))
            figures.append(figure)
        if figures or question in discussion:
            sections.append({"title": title, "figures": figures, "text": discussion.pop(question, "")})
    for section in sections:  # Only now, since the discussion can show any figure of this build as an image.
        section["text"] = converter.convert(section["text"])
    introduction = converter.convert(discussion.pop("", ""))
    for key in discussion:
        warn(f"[{key}] in {discussion_path} names no figure, so it is unused. Use: [{'], ['.join(caption_keys)}]")
    return {"introduction": introduction, "sections": sections}


def write_report(
    groups: list[RunGroup], output_directory: Path, include_published: bool, title: str, author: str
) -> None:
    typst = import_typst()
    study = Study(groups, include_published)
    if excluded_count := sum(not run.result for run in get_runs(groups)):
        warn(f"Excluded {excluded_count} runs that are unfinished or external.")
    if not study.groups:
        raise InputError(
            f"no finished run has a name that starts with one of {', '.join(QUESTION_TITLES)}. "
            "The sweep of that name makes them; `curves` draws any other run."
        )
    pdf_path = output_directory / "report.pdf"
    template = Path(__file__).with_name("template.typ").read_bytes()
    with tempfile.TemporaryDirectory() as build_directory:
        content = build_content(study, output_directory, Path(build_directory))
        data = json.dumps(content | {"title": title, "author": author}, ensure_ascii=False)
        try:
            pdf = typst.Compiler(template, root=build_directory, sys_inputs={"data": data}).compile()
        except typst.TypstError as error:
            raise InputError(f"cannot typeset {output_directory / DISCUSSION_FILE}: {error}") from None
    write_atomically(pdf_path, pdf)
    warn_missing_glyphs(find_missing_glyphs(data), pdf_path)
    # The assignment asks only for the numbered questions.
    if missing := [question for question in QUESTION_TITLES if question.startswith("q") and not study[question]]:
        print(f"Missing, as they have no finished runs: {' '.join(missing)}")
    print(f"Wrote {pdf_path}. Your discussion goes in {output_directory / DISCUSSION_FILE}.")
