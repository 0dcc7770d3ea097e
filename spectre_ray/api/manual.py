"""Renders the manual for the fleet page to link to, if the package runs from its checkout."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

_CHECKOUT = Path(__file__).parents[2]
_DOCS = _CHECKOUT / "docs"
_START = "README.md"
_ELSEWHERE = "# The manual\n\nIt is not installed here. Read `docs/README.md` in the source."
_FRAME = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Manual · spectre-ray</title>
<link rel="icon" href="../page/icon.svg">
<link rel="stylesheet" href="../page/manual.css">
{}</html>
"""

_PATHS = [*_DOCS.glob("*.md"), *_DOCS.glob("plots/*.png"), *_DOCS.glob("plots/*.svg")]
_IS_OURS = (_CHECKOUT / "pyproject.toml").exists() and (_DOCS / _START).exists()
_FILES = {path.relative_to(_DOCS).as_posix(): path for path in _PATHS if _IS_OURS}

NAMES = frozenset({_START, *_FILES})


@cache
def read(name: str) -> bytes:
    """One of `NAMES`. A page comes as HTML, with the anchors that its links expect."""
    if not name.endswith(".md"):
        return _FILES[name].read_bytes()
    markdown = MarkdownIt("js-default")  # with tables, and without raw HTML
    tokens = markdown.parse(_FILES[name].read_text("utf-8") if _FILES else _ELSEWHERE)
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            opening.attrs["id"] = re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-")
    return _FRAME.format(markdown.renderer.render(tokens, markdown.options, {})).encode()
