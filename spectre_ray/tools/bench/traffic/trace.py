"""Reads a trace of requests from CSV or JSON Lines, as people save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from spectre_ray.tools.bench.dataset import json_records, read_text
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.traffic import cells
from spectre_ray.tools.bench.traffic.cells import Cell

if TYPE_CHECKING:
    from _csv import Reader

MAX_ROWS = 1_000_000
HEADER_WITHIN_LINES = 50

TIME, DATE, PROMPT, ANSWER, MODEL = "time", "date", "prompt length", "answer length", "model"

_LENGTH = "(tokens?|tokencount|len|length|size)"
_UNITS_S = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), 1e-9),
}
# Public traces whose `timestamp` names no unit, by their other columns. The first to match holds.
_FORMATS_S = (
    ({"inputlength", "chatid", "parentchatid"}, 1.0),  # Qwen-Bailian, which has hash_ids too
    ({"inputlength", "outputlength", "hashids"}, 1e-3),  # Mooncake
    ({"requesttokens", "responsetokens", "logtype"}, 1.0),  # BurstGPT
)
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
_WANTED = "name the columns time_s, prompt_tokens, output_tokens and, if there is one, model"

_Row = tuple[str, dict[str, str]]  # its place, and its text by role


class Entry(Struct, frozen=True):
    """A request of a trace, `at_s` seconds after its first."""

    at_s: float
    prompt_tokens: int
    answer_tokens: int
    model: str | None = None


@dataclass
class _Headers:
    """What the headers met so far say about the times."""

    separator: str = ","
    names: set[str] = field(default_factory=set)
    units_s: set[float | None] = field(default_factory=set)

    @property
    def format_unit_s(self) -> float | None:
        units_s = (unit_s for names, unit_s in _FORMATS_S if names | {"timestamp"} <= self.names)
        return next(units_s, None)


def load_trace(path: Path, time_scale: float = 1.0) -> list[Entry]:
    """Return the requests in order of time; all of them name a model, or none does.

    `time_scale` is not applied, only checked against converting the unit a second time.
    """
    try:
        return parse_trace(read_text(path), time_scale)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path}: {error}") from error


def parse_trace(text: str, time_scale: float) -> list[Entry]:
    text = _FENCE.sub("", text)
    bare = _COMMENT.sub("", text)
    is_json = re.match(r"[\s\ufeff]*(\[\s*)?\{", bare)
    headers = _Headers()
    found = _json_rows(bare, headers) if is_json else _csv_rows(text, headers)
    rows = list(islice(found, MAX_ROWS + 1))
    if rows and _TOTAL.fullmatch(rows[-1][1].get(TIME, "")):
        rows.pop()
    if not rows:
        raise ValueError("there is no request below the header")
    if len(rows) > MAX_ROWS:
        raise ValueError(f"more than the limit of {MAX_ROWS:,} requests; use a part of it")
    if time_scale == headers.format_unit_s != 1:
        raise ValueError(
            f"a Mooncake trace is read in milliseconds already; drop the time scale of {time_scale}"
        )

    def column(role: str) -> list[Cell]:
        for place, row in rows:
            if not row.get(role):
                raise ValueError(f"{place}: the {role} is missing; fill it in or remove the row")
        return [(place, row[role]) for place, row in rows]

    for _, row in rows:
        if DATE in row and re.match(r"\d\d?:", row.get(TIME, "")):
            row[TIME] = f"{row[DATE]} {row[TIME]}"
    named = any(row.get(MODEL) for _, row in rows)
    units_s = headers.units_s.pop(), headers.format_unit_s
    times = cells.seconds(column(TIME), *units_s, points_may_group=headers.separator in ";\t")
    entries = map(
        Entry,
        times,
        cells.counts(column(PROMPT), PROMPT),
        cells.counts(column(ANSWER), ANSWER),
        [name for _, name in column(MODEL)] if named else [None] * len(rows),
    )
    return sorted(entries, key=lambda entry: entry.at_s)


def _json_rows(text: str, headers: _Headers) -> Iterator[_Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for place, record in json_records(text):
        if not isinstance(record, dict):
            raise ValueError(f"{place}: expected an object; {_WANTED}")
        if isinstance(usage := record.get("usage"), dict):  # a log of OpenAI responses
            record = usage | record
        names = tuple(record)
        if names not in known:
            known[names] = _columns(place, names, headers)
        values = {role: record[names[at]] for role, at in known[names].items()}
        yield place, {role: str(v).strip() for role, v in values.items() if v is not None}


def _csv_rows(text: str, headers: _Headers) -> Iterator[_Row]:
    rest = (line[0] for line in _LINE.finditer(text.replace("\ufeff", "").replace("\x1a", "")))
    lines = list(islice(rest, HEADER_WITHIN_LINES))
    start, separator = _find_header(lines)
    headers.separator = separator
    lines[start] = lines[start].lstrip("#")
    reader = _reader(chain(lines[start:], rest), separator, strict=True)
    line = start + 1
    try:
        header = next(reader)
        columns = _columns(f"line {line}", header, headers)
        line = start + reader.line_num + 1
        for row in reader:
            place, line = f"line {line}", start + reader.line_num + 1
            if not "".join(row).strip("-=:+| \t\xa0") or row == header:
                continue
            # A full row that starts with #12 or #DIV/0! is no comment.
            if row[0].startswith("#") and (len(row) != len(header) or row[0].startswith("# ")):
                continue
            if any(value.strip() for value in row[len(header) :]):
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


def _columns(place: str, names: Sequence[str], headers: _Headers) -> dict[str, int]:
    """Find each role's column, and tell `headers` the names."""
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
    headers.names.update(map(_plain, names))
    headers.units_s.add(_unit_s(names[columns[TIME]]))
    if len(headers.units_s) > 1:
        raise ValueError(f"{place}: {names[columns[TIME]]!r} names another unit than earlier rows")
    return columns


def _unit_s(name: str) -> float | None:
    if _plain(name) == "seconds" or re.search(r"([\W_][sS]|[a-z]S)\W*$", name):
        return 1.0
    time = _NAMES[TIME].fullmatch(_plain(name))
    # Any other last s is a plural's, as in `timestamps`.
    return _UNITS_S.get(time[1]) if time and time[1] != "s" else None


def _role(name: str) -> str | None:
    return next((role for role, names in _NAMES.items() if names.fullmatch(_plain(name))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
