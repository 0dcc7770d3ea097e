"""Reads a trace of requests from CSV or JSON Lines, as people save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from spectre_ray.bench.dataset import json_records, read_text
from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.traffic import cells
from spectre_ray.bench.traffic.cells import Cell

if TYPE_CHECKING:
    from _csv import Reader

MAX_ROWS = 1_000_000
HEADER_WITHIN_LINES = 50

TIME, DATE, PROMPT, ANSWER, MODEL = "time", "date", "prompt length", "answer length", "model"

_LENGTH = "(tokens?|tokencount|len|length|size)"
_UNITS_S = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "millis", "milliseconds"), 1e-3),
    "us": 1e-6,
    "ns": 1e-9,
}
# Matched against a name in lower case, without its spaces and punctuation.
_NAMES = {
    TIME: re.compile(
        "(?:(?:arrival|request|start|relative|unix|epoch)?(?:timestamp|datetime|time)"
        "|(?:arrived|created|started|sent|received)(?:at)?|arrival|offset|epoch|seconds|ts|at|t)"
        f"(?:utc|({'|'.join(_UNITS_S)}))?"
    ),
    DATE: re.compile("date"),
    PROMPT: re.compile(f"(num|n)?(context|prompt|input|request|prefill){_LENGTH}|isl|tokensin"),
    ANSWER: re.compile(
        f"(num|n)?(generated|completion|output|response|answer|decode){_LENGTH}|osl|tokensout"
    ),
    MODEL: re.compile("model(name|id)?"),
}
_LINE = re.compile(r".+\n?|\n")
_FENCE = re.compile(r"^```\w*$", re.M)
_COMMENT = re.compile(r"^(#|//).*", re.M)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.I)
_WANTED = "name the columns timestamp, prompt_tokens, output_tokens and, if there is one, model"

_Row = tuple[str, dict[str, str]]  # its place, and its text by role


class Entry(Struct, frozen=True):
    """A request of a trace, `at_s` seconds after its first."""

    at_s: float
    prompt_tokens: int
    answer_tokens: int
    model: str | None = None


def load_trace(path: Path) -> list[Entry]:
    """Return the requests in order of time; all of them name a model, or none does."""
    try:
        return parse_trace(read_text(path))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path}: {error}") from error


def parse_trace(text: str) -> list[Entry]:
    text = _FENCE.sub("", text)
    bare = _COMMENT.sub("", text)
    is_json = re.match(r"[\s\ufeff]*(\[\s*)?\{", bare)
    units_s: set[float | None] = set()
    found = _json_rows(bare, units_s) if is_json else _csv_rows(text, units_s)
    rows = list(islice(found, MAX_ROWS + 1))
    if rows and _TOTAL.fullmatch(rows[-1][1].get(TIME, "")):
        rows.pop()
    if not rows:
        raise ValueError("there is no request below the header")
    if len(rows) > MAX_ROWS:
        raise ValueError(f"more than the limit of {MAX_ROWS:,} requests; use a part of it")

    def column(role: str) -> list[Cell]:
        for place, row in rows:
            if not row.get(role):
                raise ValueError(f"{place}: the {role} is missing; fill it in or remove the row")
        return [(place, row[role]) for place, row in rows]

    for _, row in rows:
        if DATE in row and re.match(r"\d\d?:", row.get(TIME, "")):
            row[TIME] = f"{row[DATE]} {row[TIME]}"
    named = any(row.get(MODEL) for _, row in rows)
    entries = map(
        Entry,
        cells.seconds(column(TIME), units_s.pop()),
        cells.counts(column(PROMPT), PROMPT),
        cells.counts(column(ANSWER), ANSWER),
        [name for _, name in column(MODEL)] if named else [None] * len(rows),
    )
    return sorted(entries, key=lambda entry: entry.at_s)


def _json_rows(text: str, units_s: set[float | None]) -> Iterator[_Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for place, record in json_records(text):
        if not isinstance(record, dict):
            raise ValueError(f"{place}: expected an object; {_WANTED}")
        if isinstance(usage := record.get("usage"), dict):  # a log of OpenAI responses
            record = usage | record
        names = tuple(record)
        if names not in known:
            known[names] = _columns(place, names, units_s)
        values = {role: record[names[at]] for role, at in known[names].items()}
        yield place, {role: str(v).strip() for role, v in values.items() if v is not None}


def _csv_rows(text: str, units_s: set[float | None]) -> Iterator[_Row]:
    rest = (line[0] for line in _LINE.finditer(text.replace("\ufeff", "").replace("\x1a", "")))
    lines = list(islice(rest, HEADER_WITHIN_LINES))
    start, separator = _find_header(lines)
    lines[start] = lines[start].lstrip("#")
    reader = _reader(chain(lines[start:], rest), separator, strict=True)
    line = start + 1
    try:
        header = next(reader)
        columns = _columns(f"line {line}", header, units_s)
        line = start + reader.line_num + 1
        for row in reader:
            place, line = f"line {line}", start + reader.line_num + 1
            if not "".join(row).strip("-=:+| \t\xa0") or row == header:
                continue
            # A full row that starts with #12 or #DIV/0! is no comment.
            if row[0].startswith("#") and (len(row) != len(header) or row[0].startswith("# ")):
                continue
            if any(field.strip() for field in row[len(header) :]):
                raise ValueError(
                    f"{place}: {len(row)} fields under {len(header)} names; "
                    f"put quotes around a value that holds {separator!r}"
                )
            yield place, {role: row[at].strip() for role, at in columns.items() if at < len(row)}
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from error


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> "Reader":
    if separator == " ":
        lines = map(str.strip, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The first line, and the separator, that name the most of the columns we need."""
    best, found = 0, None
    for index, line in enumerate(lines):
        for separator in ",;\t| ":
            names = next(_reader([line[: csv.field_size_limit()]], separator), [])
            if (score := len({_role(name) for name in names} - {None, MODEL})) > best:
                best, found = score, (index, separator)
    if not found:
        raise ValueError(f"line 1: there is no header; {_WANTED}")
    return found


def _columns(place: str, names: Sequence[str], units_s: set[float | None]) -> dict[str, int]:
    """Find each role's column, and add the unit that the time's name gives to `units_s`."""
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if (role := _role(name)) and columns.setdefault(role, index) != index:
            raise ValueError(
                f"{place}: {names[columns[role]]!r} and {name!r} could both be the {role}; "
                "remove or rename one"
            )
    if TIME not in columns and DATE in columns:
        columns[TIME] = columns.pop(DATE)
    for role in (TIME, PROMPT, ANSWER):
        if role not in columns:
            raise ValueError(f"{place}: nothing is named as the {role}; {_WANTED}")
    time = _NAMES[TIME].fullmatch(_plain(names[columns[TIME]]))
    units_s.add(_UNITS_S.get(time[1]) if time else None)
    if len(units_s) > 1:
        raise ValueError(f"{place}: {names[columns[TIME]]!r} names another unit than earlier rows")
    return columns


def _role(name: str) -> str | None:
    return next((role for role, names in _NAMES.items() if names.fullmatch(_plain(name))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
