"""Reads a trace of requests from CSV or JSON Lines, as people save them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from spectre_ray.tools.files import read_text, reading
from spectre_ray.tools.records import csv_rows, find_header, is_json, json_records
from spectre_ray.tools.traffic.schedule import Arrival
from spectre_ray.tools.traffic.trace_columns import Column, read_counts, read_times

MAX_ROWS = 1_000_000

_TIME, _DATE, _PROMPT, _ANSWER, _MODEL = "time", "date", "prompt length", "answer length", "model"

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
    _TIME: re.compile(
        "(?:(?:arrival|request|start|relative|unix|epoch)?(?:timestamp|datetime|time)"
        "|(?:arrived|created|started|sent|received)(?:at)?|arrival|offset|epoch|seconds|ts|at|t)"
        f"(?:utc|({'|'.join(_UNITS_S)}))?"
    ),
    _DATE: re.compile("date"),
    _PROMPT: re.compile(f"(num|n)?(context|prompt|input|request|prefill){_LENGTH}|isl|tokensin"),
    _ANSWER: re.compile(
        f"(num|n)?(generated|completion|output|response|answer|decode){_LENGTH}|osl|tokensout"
    ),
    _MODEL: re.compile("model(name|id)?"),
}
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.I)
_WANTED = "name the columns time_s, prompt_tokens, output_tokens and, if there is one, model"

_Row = tuple[str, dict[str, str]]  # its place, and its text by role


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


def load_trace(path: Path, time_scale: float = 1.0) -> list[Arrival]:
    """Return the requests in order of time; all of them name a model, or none does.

    `time_scale` is not applied, only checked against converting the unit a second time.
    """
    with reading(path):
        return _parse(read_text(path), time_scale)


def _parse(text: str, time_scale: float) -> list[Arrival]:
    headers = _Headers()
    found = _json_rows(text, headers) if is_json(text) else _csv_rows(text, headers)
    rows = list(islice(found, MAX_ROWS + 1))
    if rows and _TOTAL.fullmatch(rows[-1][1].get(_TIME, "")):
        rows.pop()
    if not rows:
        raise ValueError("there is no request below the header")
    if len(rows) > MAX_ROWS:
        raise ValueError(f"more than the limit of {MAX_ROWS:,} requests; use a part of it")
    if time_scale == headers.format_unit_s != 1:
        raise ValueError(
            f"a Mooncake trace is read in milliseconds already; drop the time scale of {time_scale}"
        )

    def column(role: str) -> Column:
        for place, row in rows:
            if not row.get(role):
                raise ValueError(f"{place}: the {role} is missing; fill it in or remove the row")
        return [(place, row[role]) for place, row in rows]

    for _, row in rows:
        if _DATE in row and re.match(r"\d\d?:", row.get(_TIME, "")):
            row[_TIME] = f"{row[_DATE]} {row[_TIME]}"
    named = any(row.get(_MODEL) for _, row in rows)
    units_s = headers.units_s.pop(), headers.format_unit_s
    times = read_times(column(_TIME), *units_s, points_may_group=headers.separator in ";\t")
    models = [name for _, name in column(_MODEL)] if named else [""] * len(rows)
    lengths = (read_counts(column(role), role) for role in (_PROMPT, _ANSWER))
    entries = map(Arrival, times, models, *lengths)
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
    found = find_header(text, lambda names: len(set(map(_role, names)) - {None, _MODEL}))
    if not found:
        raise ValueError(f"line 1: there is no header; {_WANTED}")
    headers.separator, rows = found[1], csv_rows(text, *found)
    columns = _columns(*next(rows), headers)
    for place, row in rows:
        yield place, {role: row[at].strip() for role, at in columns.items() if at < len(row)}


def _columns(place: str, names: Sequence[str], headers: _Headers) -> dict[str, int]:
    """Find each role's column, and tell `headers` the names."""
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if (role := _role(name)) and columns.setdefault(role, index) != index:
            raise ValueError(
                f"{place}: {names[columns[role]]!r} and {name!r} could both be the {role}; "
                "remove or rename one"
            )
    if _TIME not in columns and _DATE in columns:
        columns[_TIME] = columns.pop(_DATE)
    for role in (_TIME, _PROMPT, _ANSWER):
        if role not in columns:
            raise ValueError(f"{place}: nothing is named as the {role}; {_WANTED}")
    headers.names.update(map(_plain, names))
    headers.units_s.add(_unit_s(names[columns[_TIME]]))
    if len(headers.units_s) > 1:
        raise ValueError(f"{place}: {names[columns[_TIME]]!r} names another unit than earlier rows")
    return columns


def _unit_s(name: str) -> float | None:
    if _plain(name) == "seconds" or re.search(r"([\W_][sS]|[a-z]S)\W*$", name):
        return 1.0
    time = _NAMES[_TIME].fullmatch(_plain(name))
    # Any other last s is a plural's, as in `timestamps`.
    return _UNITS_S.get(time[1]) if time and time[1] != "s" else None


def _role(name: str) -> str | None:
    return next((role for role, names in _NAMES.items() if names.fullmatch(_plain(name))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
