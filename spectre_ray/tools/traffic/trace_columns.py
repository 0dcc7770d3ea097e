"""Reads a trace's columns of times and of token counts, however they are spelt."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TypeVar

from dateutil import parser  # type: ignore[import-untyped]

Column = Sequence[tuple[str, str]]  # each value's place in the file, and its text
_Value = TypeVar("_Value", int, float)

_MAX_TOKENS = 10_000_000

_GROUPING = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3})")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{point}\d*)?"
_TIME_OF_DAY = re.compile(r"(?!\d+:[\d.,]+$).*(\d:\d\d|\dT\d{4})")  # 17:03 alone may be minutes
_CLOCK = re.compile(r"(\d{1,6}):([0-5]?\d):([0-5]\d(?:[.,]\d+)?)")
_CLOCK_ALONE = re.compile(r"\d+:")
_DAY_OR_MONTH = re.compile(r"(\d\d?)[-/.]\d\d?[-/.]")
_APACHE_COLON = re.compile(r"(?<=/\d{4}):")  # between a year and an hour
_TIMES = "numbers like 1234.5, or hours, minutes and seconds like 2024-01-31 18:17:03.5, throughout"
_EPOCH_S = 1e9, 2.6e9  # the years 2001 to 2052
_ANY_DAY = datetime(2000, 1, 1)  # of a leap year, for times that leave out their year or date


def read_counts(column: Column, what: str) -> list[int]:
    """A count has no fraction, which tells 4,808 and 4.808 from decimals."""
    readings = []
    for point in ".,":
        values = [_number(text, point) for _, text in column]
        readings.append([int(v) if v is not None and _is_count(v) else None for v in values])
    return _agreed(column, readings, what, f"a whole number from 0 to {_MAX_TOKENS:,}, like 1200")


def read_times(
    column: Column, named_s: float | None, usual_s: float | None, points_may_group: bool
) -> list[float]:
    """Seconds after the earliest time.

    A number counts the unit that its column names, or an epoch's, or that of the trace's format.
    """
    if _NUMBER.fullmatch(_GROUPING.sub("", column[0][1])):
        times = _in_seconds(column, _numbers(column, points_may_group), named_s, usual_s)
    else:
        times = _dates(column)
    earliest = min(times)
    for (place, text), time in zip(column, times, strict=True):
        if not math.isfinite(time):
            raise ValueError(f"{place}: the time {text[:60]!r} is too far from the others")
    return [round(time - earliest, 6) for time in times]


def _is_count(value: float) -> bool:
    return value.is_integer() and 0 <= value <= _MAX_TOKENS


def _number(text: str, point: str) -> float | None:
    if text.isascii() and text.isdigit() and len(text) < 30:
        return float(text)
    text, mark = _GROUPING.sub("", text), "," if point == "." else "."
    if re.fullmatch(_THOUSANDS.format(mark=mark, point=point), text):
        text = text.replace(mark, "")
    if mark in text or text.count(point) > 1 or not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(point, "."))
    return value if math.isfinite(value) else None


def _agreed(
    column: Column, readings: Sequence[Sequence[_Value | None]], what: str, wanted: str
) -> list[_Value]:
    """The column's one meaning, among the conventions under which all of it can be read."""
    whole = [[v for v in reading if v is not None] for reading in readings if None not in reading]
    if not whole:
        place, text = column[max(reading.index(None) for reading in readings)]
        raise ValueError(f"{place}: the {what} is {text[:60]!r}; use {wanted}")
    for (place, text), one, other in zip(column, whole[0], whole[-1], strict=True):
        if one != other:
            raise ValueError(f"{place}: the {what} {text!r} can be read two ways; use {wanted}")
    return whole[0]


def _numbers(column: Column, points_may_group: bool) -> list[float]:
    """Programs write a decimal point, so 1.234 is a thousand only in a spreadsheet's file."""
    points = ".," if points_may_group or any("," in text for _, text in column) else "."
    readings = [[_number(text, point) for _, text in column] for point in points]
    return _agreed(column, readings, "time", _TIMES)


def _in_seconds(
    column: Column, times: Sequence[float], named_s: float | None, usual_s: float | None
) -> list[float]:
    low, high = min(times), max(times)
    if low == high:  # all at once, in any unit
        return [0.0] * len(times)
    epoch_s = _epoch_unit_s(low)
    for (place, text), time in zip(column, times, strict=True):
        if named_s is None and epoch_s and _epoch_unit_s(time) != epoch_s:
            raise ValueError(f"{place}: the time {text!r} is in another unit than the earliest")
    if not (unit_s := named_s or epoch_s or usual_s):
        place, text = column[times.index(high)]
        raise ValueError(
            f"{place}: the time {text[:60]!r} has no unit; "
            "name its column time_s, time_ms, time_us or time_ns, or give dates"
        )
    return [(time - low) * unit_s for time in times]


def _epoch_unit_s(time: float) -> float | None:
    units_s = 1.0, 1e-3, 1e-6, 1e-9
    return next((unit for unit in units_s if _EPOCH_S[0] <= time * unit < _EPOCH_S[1]), None)


def _dates(column: Column) -> list[float]:
    """Only differences matter, so 01/02/2024 is ambiguous only beside another day."""
    orders = (False, True) if any(_DAY_OR_MONTH.match(text) for _, text in column) else (False,)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # of an unknown zone
        readings = [_since_the_first(column, day_first) for day_first in orders]
    times = _agreed(column, readings, "time", _TIMES)
    for (place, text), before, time in zip(column[1:], times, times[1:], strict=False):
        if before - time > 12 * 3600 and _CLOCK_ALONE.match(text):
            raise ValueError(f"{place}: the time {text!r} may be past midnight; add the dates")
    return times


def _since_the_first(column: Column, day_first: bool) -> list[float | None]:
    dates = [_date(text, day_first) for _, text in column]
    origin, is_clock = dates[0], bool(_CLOCK_ALONE.match(column[0][1]))
    for (place, text), date in zip(column, dates, strict=True):
        if date and origin and (date.tzinfo is None) != (origin.tzinfo is None):
            raise ValueError(f"{place}: {text!r}; give a time zone in every row or in none")
        if date and bool(_CLOCK_ALONE.match(text)) != is_clock:
            raise ValueError(f"{place}: {text!r}; give a date in every row or in none")
    return [(date - origin).total_seconds() if date and origin else None for date in dates]


def _date(text: str, day_first: bool) -> datetime | None:
    """None unless it has a time of day, and its day and month are in that order."""
    if clock := _CLOCK.fullmatch(text):  # whose hours may go past 23
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups())
        return _ANY_DAY + timedelta(hours=hours, minutes=minutes, seconds=seconds)
    if not _TIME_OF_DAY.match(text):
        return None
    with suppress(ValueError):  # dateutil would take a minute over a million of these
        return datetime.fromisoformat(text)
    first, text = _DAY_OR_MONTH.match(text), _APACHE_COLON.sub(" ", text)
    with suppress(ValueError, TypeError, ArithmeticError, RuntimeWarning):
        date: datetime = parser.parse(text, default=_ANY_DAY, dayfirst=day_first and bool(first))
        date.utcoffset()  # refuses a zone of a day or more
        is_in_order = not first or int(first[1]) == (date.day if day_first else date.month)
        return date if is_in_order else None
    return None
