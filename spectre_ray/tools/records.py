"""Splits the text of a dataset, a trace or a log into records, each with its place in the file."""

import _csv
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product

from msgspec import Struct

_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t| "

# Joining files leaves byte-order marks between records, and DOS tools end a file with Ctrl-Z.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]")
_OPENS_ARRAY = re.compile(r"\[\s*(?=\]|(\[\s*)?\{)")
_OPENS_LINE = re.compile(r"\n([^\S\n]*+)[^\s\]}]")
_FENCE = re.compile(r"^```\w*$", re.M)  # around text that was pasted from a chat
_COMMENT = re.compile(r"^(#|//|```).*", re.M)
_DECODER = json.JSONDecoder()

Record = tuple[str, object]  # its place, which is a line or an entry of an array, and its value
Row = tuple[str, list[str]]


class Skipped(Struct, frozen=True):
    """A record that cannot be used."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


class _Uncounted(str):
    """`json` counts the lines before each fault, which is quadratic in a log with many."""

    def count(self, *_: object) -> int:
        return 0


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
    text = _Uncounted(_COMMENT.sub("", text))
    at, end, line, array, entries = 0, 0, 1, "", 0
    while found := _NEXT_VALUE.search(text, end):
        line += str.count(text, "\n", at, found.start())
        at, end = found.span()
        if array and found[0] == "]":
            array = ""
        elif not array and _opens_records(text, at, is_part):
            array, entries = f"line {line}", 0
        else:
            entries += 1
            place = f"{array}, entry {entries}" if array else f"line {line}"
            try:
                value, end = _decode(text, at, line)
                yield place, value
            except ValueError as error:
                end, is_level = _skip(text, at)
                is_lost = bool(array) and not is_level
                array = "" if is_lost else array
                yield Skipped(place, f"{error}{'; the array is read no further' * is_lost}")
    if array:
        yield Skipped(f"{array}, entry {entries + 1}", "the array is cut off before it")


def _opens_records(text: str, at: int, is_part: Callable[[object], bool]) -> bool:
    if opening := _OPENS_ARRAY.match(text, at):
        with suppress(ValueError):
            return not is_part(_decode(text, opening.end())[0])
    return bool(opening)


def _decode(text: str, at: int, line: int = 1) -> tuple[object, int]:
    """The value that starts there, and its end."""
    try:
        return _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        line += str.count(text, "\n", at, error.pos)
        near = text[error.pos : error.pos + 20].partition("\n")[0]
        where = f"line {line}, column {error.colno}, at {near!r}"
        raise ValueError(f"not valid JSON ({error.msg.removesuffix(' at')}: {where})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except ValueError:
        raise ValueError("a number has too many digits") from None


def _skip(text: str, at: int) -> tuple[int, bool]:
    """Past this line and those indented under it. Says whether the next is level with `at`."""
    before = text[text.rfind("\n", 0, at) + 1 : at]
    indent = len(before) - len(before.lstrip())
    for later in _OPENS_LINE.finditer(text, at):
        if len(later[1]) <= indent:
            return later.end(1), len(later[1]) == indent == len(before)
    return len(text), False


def csv_table(text: str, score: Callable[[Sequence[str]], int]) -> tuple[str, Iterator[Row]] | None:
    """The separator, and the rows from the header on.

    They are the separator and the line whose names get the best score. `csv.Sniffer` knows no
    names, so a decimal comma or a bar in another column's name would mislead it.
    """
    bare = _FENCE.sub("", text).replace("\ufeff", "").replace("\x1a", "")
    lines = (line[0] for line in re.finditer(r".+\n?|\n", bare))
    top = list(islice(lines, _HEADER_WITHIN_LINES))

    def points(choice: tuple[int, str]) -> int:
        at, separator = choice
        return score(next(_split([top[at][: csv.field_size_limit()]], separator), []))

    best = max(product(range(len(top)), _SEPARATORS), key=points, default=None)
    if not (best and points(best)):
        return None
    at, separator = best
    return separator, _rows(chain([top[at].lstrip("#")], top[at + 1 :], lines), at, separator)


def _rows(lines: Iterator[str], above: int, separator: str) -> Iterator[Row]:
    """The header, and then each row that is not blank, a rule, a comment or the header again."""
    rows = _split(lines, separator, strict=True)
    header, line = list[str](), above + 1
    try:
        for row in rows:
            place, line = f"line {line}", above + rows.line_num + 1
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


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> "_csv.Reader":
    if separator == " ":
        lines = map(str.strip, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _is_filler(row: list[str], header: list[str]) -> bool:
    if row == header or not "".join(row).strip("-=:+| \t\xa0"):
        return True
    # A full row that starts with #12 or #DIV/0! is no comment.
    return row[0].startswith("#") and (len(row) != len(header) or row[0].startswith("# "))
