"""Writes a report to the terminal and as Markdown, in both of which every name stays text."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rich import box, table

from spectre_ray.terminal import open_stdout, plain_text, printable, say

_T = TypeVar("_T")

# Also what starts a list, a bare link or an emoji. An underscore inside a word has no effect.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//|[\w+-]+:)|(?<=www)\.", re.I
)


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]  # the header first
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class ReportWriter:
    """Prints each part as it comes, and keeps it for `markdown`."""

    def __init__(self) -> None:
        self._console = open_stdout()
        self._blocks: list[str] = []

    def say(self, lines: Iterable[str], style: str | None = None) -> None:
        for line in lines:
            say(self._console, line, style)
            self._blocks.append(_escaped(line))

    def show(self, *tables: Table) -> None:
        console = self._console
        for each in tables:
            header, *rows = ([plain_text(console, entry) for entry in row] for row in each.rows)
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False)
            for index, name in enumerate(header):
                grid.add_column(name, justify="right" if index else "left", overflow="fold")
            for row in rows:
                grid.add_row(*row)
            console.print()
            say(console, each.title, "bold")
            console.print(grid)
            self._blocks += [f"### {_escaped(each.title)}", _markdown_grid(each.rows)]
            self.say(each.remarks)
            self.say(each.warnings, "yellow")

    def markdown(self) -> bytes:
        return ("\n\n".join(self._blocks) + "\n").encode()


def tabulate(items: Iterable[_T], columns: Mapping[str, Callable[[_T], str]]) -> list[list[str]]:
    """The columns' names, and then a row for each item."""
    return [list(columns), *([entry(item) for entry in columns.values()] for item in items)]


def side_by_side(columns: Mapping[str, Mapping[str, str]]) -> list[list[str]]:
    """The columns' names, and then a row for each label that the first column has."""
    labels = next(iter(columns.values()))
    rows = ([label, *(column[label] for column in columns.values())] for label in labels)
    return [["", *columns], *rows]


def fixed(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else f"{value:{style}}"


def significant(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None or not math.isfinite(value):
        return "-"
    exponent = int(f"{value:.2e}".partition("e")[2])  # once it is rounded
    return f"{value:,.{max(0, 2 - exponent)}f}" if value else "0"


def percent(share: float | None) -> str:
    """Rounded down, so that a near miss does not read as the target."""
    return "-" if share is None else f"{math.floor(share * 1000 + 1e-9) / 10:.1f}%"


def listed(names: Iterable[str], most: int = 10) -> str:
    every = list(names)
    return ", ".join(every[:most]) + f" and {len(every) - most} more" * (len(every) > most)


def _markdown_grid(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in rows)
    return "\n".join([header, "|---|" + "---:|" * (len(rows[0]) - 1), *body])


def _escaped(text: str) -> str:
    return text if text == "-" else _MARKUP.sub(r"\\\g<0>", printable(text))
