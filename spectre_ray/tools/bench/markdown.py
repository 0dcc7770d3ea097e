"""Writes tables as Markdown, in which every name stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.text import printable

# Also what starts a list, a bare link or an emoji. An underscore inside a word has no effect.
_ACTIVE = re.compile(
    r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//|[\w+-]+:)|(?<=www)\.", re.I
)


def markdown(lines: Iterable[str], tables: Iterable[Table]) -> str:
    blocks = [*map(_text, lines), *(block for table in tables for block in _blocks(table))]
    return "\n\n".join(blocks) + "\n"


def _blocks(table: Table) -> Iterator[str]:
    yield f"### {_text(table.title)}"
    rule = "|---|" + "---:|" * (len(table.header) - 1)
    yield "\n".join([_row(table.header), rule, *map(_row, table.rows)])
    yield from map(_text, table.remarks + table.warnings)


def _row(entries: Sequence[str]) -> str:
    return "| " + " | ".join(entry if entry == "-" else _text(entry) for entry in entries) + " |"


def _text(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", printable(text))
