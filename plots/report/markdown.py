"""Convert Markdown to the syntax tree that template.typ typesets. It is data, so no text is run as Typst code."""

import io
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import matplotlib as mpl
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image
from mdit_py_plugins.dollarmath import dollarmath_plugin

from ..errors import InputError

IMAGE_SUFFIXES = [".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf"]
# With these options, "$5 and $10" is text, and so is "<b>".
PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_labels=False, double_inline=True)
)


def find_verbatim_lines(text: str) -> set[int]:
    """The indices of the lines in code fences and display equations."""
    spans = [token.map for token in PARSER.parse(text) if token.type in ("fence", "math_block") and token.map]
    return {index for start, end in spans for index in range(start, end)}


@dataclass
class MarkdownConverter:
    source_path: Path  # Image paths are relative to its directory.
    build_directory: Path  # receives the images and the rendered equations
    file_count: int = 0

    def allocate_file(self, suffix: str) -> Path:
        self.file_count += 1
        return self.build_directory / f"asset-{self.file_count}{suffix}"

    def render_equation(self, latex: str) -> dict[str, Any]:
        """Typst's own math syntax is not LaTeX, so matplotlib renders each equation."""
        content = io.BytesIO()
        font = FontProperties(size=10, math_fontfamily="cm")
        try:
            with mpl.rc_context({"text.parse_math": True, "savefig.transparent": True}):
                depth = math_to_image(f"${' '.join(latex.split())}$", content, font, format="svg")
        except ValueError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"cannot typeset the equation {latex.strip()} in {self.source_path}: {reason}") from None
        path = self.allocate_file(".svg")
        path.write_bytes(content.getvalue())
        return {"file": path.name, "depth": float(depth)}

    def copy_image(self, url: str) -> dict[str, Any]:
        source = self.source_path.parent / Path(unquote(url)).expanduser()
        if not source.is_file() or source.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(
                f"the image {unquote(url)} in {self.source_path} must be a local file ({', '.join(IMAGE_SUFFIXES)}), "
                f"with a path relative to {self.source_path.parent}."
            )
        path = self.allocate_file(source.suffix.lower())
        shutil.copyfile(source, path)
        return {"file": path.name}

    def convert_node(self, node: SyntaxTreeNode) -> dict[str, Any]:
        converted: dict[str, Any] = {
            "type": "inline" if node.hidden else node.type,  # A tight list hides its paragraphs.
            "tag": node.tag,
            "text": "" if node.children else node.content,
            "attributes": node.attrs,
            "children": [self.convert_node(child) for child in node.children],
        }
        if node.type.startswith("math_"):
            return converted | self.render_equation(node.content)
        if node.type == "image":
            return converted | self.copy_image(str(node.attrs["src"]))
        return converted

    def convert(self, text: str) -> list[dict[str, Any]]:
        return [self.convert_node(node) for node in SyntaxTreeNode(PARSER.parse(text)).children]
