"""Reads a trace of requests from CSV or JSON Lines, as people save them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from spectre_ray.tools.files import read_text, reading
from spectre_ray.tools.records import csv_table, is_json, json_records
from spectre_ray.tools.traffic.schedule import Arrival
from spectre_ray.tools.traffic.trace_columns import Column, read_counts, read_times

MAX_ROWS = 1_000_000

_TIME, _DATE, _PROMPT, _ANSWER, _MODEL = "time", "date", "prompt length", "answer length", "model"
_FIRST = "first column"  # where a row of totals says so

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

_Row = tuple[str, "_Header", dict[str, str]]  # its place, its names, and its text by role


class _Header:
    """Which of these names has each role, and what they say about the times."""

    def __init__(self, place: str, names: Sequence[str], separator: str = ",") -> None:
        self._columns = columns = {_FIRST: 0}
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
        plain = set(map(_plain, names))
        self.format_s = next((s for keys, s in _FORMATS_S if keys | {"timestamp"} <= plain), None)
        self.named_s = _unit_s(names[columns[_TIME]])
        self.is_spreadsheet = separator in ";\t"

    def pick(self, values: Sequence[object]) -> dict[str, str]:
        """A row's text, by role."""
        row = {role: values[at] for role, at in self._columns.items() if at < len(values)}
        texts = {role: str(value).strip() for role, value in row.items() if value is not None}
        if _DATE in texts and re.match(r"\d\d?:", texts.get(_TIME, "")):
            texts[_TIME] = f"{texts[_DATE]} {texts[_TIME]}"
        return texts


def load_trace(path: Path, time_scale: float = 1.0) -> list[Arrival]:
    """Return the requests in order of time; all of them name a model, or none does.

    `time_scale` is not applied, only checked against converting the unit a second time.
    """
    with reading(path):
        return _arrivals(list(islice(_rows(read_text(path)), MAX_ROWS + 1)), time_scale)


def _rows(text: str) -> Iterator[_Row]:
    if is_json(text):
        headers: dict[tuple[str, ...], _Header] = {}
        for place, record in json_records(text):
            if not isinstance(record, dict):
                raise ValueError(f"{place}: expected an object; {_WANTED}")
            if isinstance(usage := record.get("usage"), dict):  # a log of OpenAI responses
                record = usage | record
            if (names := tuple(record)) not in headers:
                headers[names] = _Header(place, names)
            yield place, headers[names], headers[names].pick(list(record.values()))
    elif table := csv_table(text, lambda names: len(set(map(_role, names)) - {None, _MODEL})):
        separator, rows = table
        header = _Header(*next(rows), separator)
        yield from ((place, header, header.pick(values)) for place, values in rows)
    else:
        raise ValueError(f"line 1: there is no header; {_WANTED}")


def _arrivals(rows: list[_Row], time_scale: float) -> list[Arrival]:
    last = rows[-1][2] if rows else {}
    if _TOTAL.fullmatch(last.get(_TIME) or last.get(_FIRST, "")):
        rows.pop()
    if not rows:
        raise ValueError("there is no request below the header")
    if len(rows) > MAX_ROWS:
        raise ValueError(f"more than the limit of {MAX_ROWS:,} requests; use a part of it")
    _, first, _ = rows[0]
    if time_scale == first.format_s != 1:
        raise ValueError(
            f"a Mooncake trace is read in milliseconds already; drop the time scale of {time_scale}"
        )

    def column(role: str) -> Column:
        for place, header, row in rows:
            if header.named_s != first.named_s:
                raise ValueError(f"{place}: the time's name has another unit than in earlier rows")
            if not row.get(role):
                raise ValueError(f"{place}: the {role} is missing; fill it in or remove the row")
        return [(place, row[role]) for place, _, row in rows]

    times = read_times(column(_TIME), first.named_s, first.format_s, first.is_spreadsheet)
    is_named = any(row.get(_MODEL) for _, _, row in rows)
    models = [name for _, name in column(_MODEL)] if is_named else [""] * len(rows)
    lengths = (read_counts(column(role), role) for role in (_PROMPT, _ANSWER))
    return sorted(map(Arrival, times, models, *lengths), key=lambda arrival: arrival.at_s)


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
