"""Splits the text of a dataset, a trace or a log into records, each with its place in the file."""

import _csv
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from msgspec import Struct

_HEADER_WITHIN_LINES = 50

# Joining files leaves byte-order marks between records, and DOS tools end a file with Ctrl-Z.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]")
_OPENS_ARRAY = re.compile(r"\[\s*(?=\]|(\[\s*)?\{)")
_OPENS_LINE = re.compile(r"\n([^\S\n]*+)[^\s\]}]")
_FENCE = re.compile(r"^```\w*$", re.M)  # around text that was pasted from a chat
_COMMENT = re.compile(r"^(#|//|```).*", re.M)
_DECODER = json.JSONDecoder()

Record = tuple[str, object]  # its place, which is a line or an entry of an array, and its value


class Skipped(Struct, frozen=True):
    """A record that cannot be used."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


def is_json(text: str) -> bool:
    return bool(re.match(r"[\s\ufeff]*(\[\s*)?\{", _COMMENT.sub("", text)))


def json_records(text: str) -> Iterator[Record]:
    """Of JSON Lines or a JSON array. Refuses the first that is broken."""
    for item in scan_json(text):
        if isinstance(item, Skipped):
            raise ValueError(str(item))
        yield item


def scan_json(
    text: str, is_part: Callable[[object], bool] = lambda value: False
) -> Iterator[Record | Skipped]:
    """Goes on past broken records. An array whose first entry `is_part` of a record is one."""
    text = _COMMENT.sub("", text)
    at, line, array, entries = 0, _Line(text), None, 0
    while found := _NEXT_VALUE.search(text, at):
        line.move_to(at := found.start())
        if array and found[0] == "]":
            at, array = at + 1, None
        elif not array and _opens_records(line, at, is_part):
            at, array, entries = at + 1, f"line {line.number}", 0
        else:
            entries += 1
            place = f"{array}, entry {entries}" if array else f"line {line.number}"
            try:
                value, at = line.decode(at)
                yield place, value
            except ValueError as error:
                at, is_level = line.skip(at)
                is_lost = bool(array) and not is_level
                array = None if is_lost else array
                yield Skipped(place, f"{error}{'; the array is read no further' * is_lost}")
    if array:
        yield Skipped(f"{array}, entry {entries + 1}", "the array is cut off before it")


def _opens_records(line: "_Line", at: int, is_part: Callable[[object], bool]) -> bool:
    if opening := _OPENS_ARRAY.match(line.text, at):
        with suppress(ValueError):
            return not is_part(line.decode(opening.end())[0])
    return bool(opening)


class _Line:
    """A value is decoded within its line if it can be, as an error counts every line before it."""

    def __init__(self, text: str) -> None:
        self.text, self.number = text, 1
        self._start, self._row = 0, ""

    def move_to(self, at: int) -> None:
        if at >= self._start + len(self._row):
            start, end = self.text.rfind("\n", 0, at) + 1, self.text.find("\n", at)
            self.number += self.text.count("\n", self._start, start)
            self._start, self._row = start, self.text[start : end if end >= 0 else None]

    def decode(self, at: int) -> tuple[object, int]:
        """The value that starts there, and its end."""
        for source, start, first in (self._row, self._start, self.number), (self.text, 0, 1):
            try:
                value, end = _DECODER.raw_decode(source, at - start)
                return value, start + end
            except json.JSONDecodeError as error:
                near = source[error.pos : error.pos + 20].partition("\n")[0]
                where = f"line {first + error.lineno - 1}, column {error.colno}, at {near!r}"
                cause = f"{error.msg.removesuffix(' at')}: {where}"
                if error.pos < len(source):
                    break
            except RecursionError:
                raise ValueError("nested too deeply") from None
            except ValueError:
                raise ValueError("a number has too many digits") from None
        raise ValueError(f"not valid JSON ({cause})")

    def skip(self, at: int) -> tuple[int, bool]:
        """Past this line and those indented under it. Says whether the next is level with `at`."""
        indent = len(self._row) - len(self._row.lstrip())
        for later in _OPENS_LINE.finditer(self.text, at):
            if len(later[1]) <= indent:
                return later.end(1), len(later[1]) == indent == at - self._start
        return len(self.text), False


def find_header(text: str, score: Callable[[Sequence[str]], int]) -> tuple[int, str] | None:
    """The index of the first line, and the separator, whose fields get the best score."""
    best, found = 0, None
    for index, line in enumerate(islice(_lines(text), _HEADER_WITHIN_LINES)):
        for separator in ",;\t| ":
            names = next(_split([line[: csv.field_size_limit()]], separator), [])
            if (points := score(names)) > best:
                best, found = points, (index, separator)
    return found


def csv_rows(text: str, header_at: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    """The header, and then each row that is not blank, a rule, a comment or the header again."""
    lines = islice(_lines(text), header_at, None)
    rows = _split(chain([next(lines).lstrip("#")], lines), separator, strict=True)
    header, line = list[str](), header_at + 1
    try:
        for row in rows:
            place, line = f"line {line}", header_at + rows.line_num + 1
            header = header or row
            if row is not header and _is_filler(row, header):
                continue
            if any(value.strip() for value in row[len(header) :]):
                raise ValueError(
                    f"{place}: {len(row)} fields under {len(header)} names; "
                    f"put quotes around a value that holds {separator!r}"
                )
            yield place, row
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from error


def _lines(text: str) -> Iterator[str]:
    bare = _FENCE.sub("", text).replace("\ufeff", "").replace("\x1a", "")
    return (line[0] for line in re.finditer(r".+\n?|\n", bare))


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> "_csv.Reader":
    if separator == " ":
        lines = map(str.strip, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _is_filler(row: list[str], header: list[str]) -> bool:
    if row == header or not "".join(row).strip("-=:+| \t\xa0"):
        return True
    # A full row that starts with #12 or #DIV/0! is no comment.
    return row[0].startswith("#") and (len(row) != len(header) or row[0].startswith("# "))
