"""Reads records, such as prompts, from a JSON Lines file or a JSON array."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from itertools import count
from pathlib import Path

from msgspec import Struct

from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.prompts import Prompt
from spectre_ray.tools.bench.text import printable

MAX_BYTES = 64 * 2**20

# Joining files leaves byte-order marks between records, and DOS tools end a file with Ctrl-Z.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")
_OPENS_ARRAY = re.compile(r"\[\s*(\]|(\[\s*)?\{)")
_OPENS_LINE = re.compile(r"\n([^\S\n]*+)[^\s\]}]")
_CRLF = re.compile(r"(?<!\r)\r++\n")  # tried once for a run of returns, not from each of them

Record = tuple[str, object]  # its place, which is a line or an entry of an array, and its value


class Skipped(Struct, frozen=True):
    """A record that cannot be used."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


def load_dataset(path: Path) -> list[Prompt]:
    """Return every prompt in the file, each named by its place in it."""
    try:
        prompts = [_prompt(place, record) for place, record in json_records(read_text(path))]
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path}: {error}") from error
    if not prompts:
        raise BenchError(f'{path} has no prompts; write one a line, as {{"prompt": "..."}}')
    return prompts


def read_text(path: Path, max_bytes: int | None = None, *, strict: bool = True) -> str:
    """Unless `strict`, bad UTF-8 and a cut last character spoil only their own record."""
    max_bytes = max_bytes or MAX_BYTES
    with path.open("rb") as file:
        raw = file.read(max_bytes + 1)
    if len(raw) > max_bytes:
        raise ValueError(f"larger than the limit of {max_bytes // 2**20} MiB; use a part of it")
    encoding = json.detect_encoding(raw)
    decoder = codecs.getincrementaldecoder(encoding)("strict" if strict else "surrogateescape")
    try:
        return _CRLF.sub("\n", decoder.decode(raw, final=strict)).replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from error


def json_records(text: str) -> Iterator[Record]:
    """Refuses the first record that is broken."""
    for item in scan_records(text):
        if isinstance(item, Skipped):
            raise ValueError(str(item))
        yield item


def scan_records(
    text: str, is_part: Callable[[object], bool] = lambda value: False
) -> Iterator[Record | Skipped]:
    """Goes on past broken records. An array whose first entry `is_part` of a record is one."""
    cursor = _Cursor(text)
    while cursor.seek():
        place = f"line {cursor.line}"
        if cursor.enter_array(is_part):
            yield from _entries(cursor, place)
            continue
        try:
            yield place, cursor.read()
        except ValueError as error:
            yield Skipped(place, str(error))
            cursor.pass_broken()


def _entries(cursor: "_Cursor", array: str) -> Iterator[Record | Skipped]:
    """One at a time, so that those before a cut are kept."""
    for place in (f"{array}, entry {number}" for number in count(1)):
        if not cursor.seek():
            yield Skipped(place, "the array is cut off before it")
            return
        if cursor.leave_array():
            return
        try:
            yield place, cursor.read()
        except ValueError as error:
            goes_on = cursor.pass_broken()
            yield Skipped(place, f"{error}{'' if goes_on else '; the array is read no further'}")
            if not goes_on:
                return


class _Cursor:
    """Decodes within one line if it can, as a decoder's error counts every line before it."""

    def __init__(self, text: str) -> None:
        self.line = 1
        self._text, self._decoder = text, json.JSONDecoder()
        self._at, self._row_start, self._row = 0, 0, ""

    def seek(self) -> bool:
        """To whatever comes next, if anything does."""
        text = self._text
        if gap := _BETWEEN_RECORDS.match(text, self._at):
            self._at = gap.end()
        if self._row_start + len(self._row) <= self._at < len(text):
            start, end = text.rfind("\n", 0, self._at) + 1, text.find("\n", self._at)
            self.line += text.count("\n", self._row_start, start)
            self._row_start, self._row = start, text[start : end if end >= 0 else None]
        return self._at < len(text)

    def enter_array(self, is_part: Callable[[object], bool]) -> bool:
        if not _OPENS_ARRAY.match(self._text, self._at):
            return False
        first = copy(self)
        first._at += 1
        first.seek()
        with suppress(ValueError):
            if is_part(first.read()):
                return False
        self._at += 1
        return True

    def leave_array(self) -> bool:
        closes = self._text.startswith("]", self._at)
        self._at += closes
        return closes

    def read(self) -> object:
        source, offset, line = self._row, self._row_start, self.line
        try:
            try:
                value, end = self._decoder.raw_decode(source, self._at - offset)
            except json.JSONDecodeError as error:
                if error.pos < len(source):
                    raise
                source, offset, line = self._text, 0, 1
                value, end = self._decoder.raw_decode(source, self._at)
        except json.JSONDecodeError as error:
            near = source[error.pos : error.pos + 20].partition("\n")[0]
            raise ValueError(
                f"not valid JSON ({error.msg.removesuffix(' at')}: "
                f"line {line + error.lineno - 1}, column {error.colno}, at {near!r})"
            ) from error
        except RecursionError as error:
            raise ValueError("nested too deeply") from error
        except ValueError as error:
            raise ValueError("a number has too many digits") from error
        self._at = offset + end
        return value

    def pass_broken(self) -> bool:
        """Past this line and those indented under it. Says whether the next is level with it."""
        indent = len(self._row) - len(self._row.lstrip())
        began_line = self._at == self._row_start + indent
        later = _OPENS_LINE.finditer(self._text, self._at)
        found = next((each for each in later if len(each[1]) <= indent), None)
        self._at = found.end(1) if found else len(self._text)
        return began_line and found is not None and len(found[1]) == indent


def _prompt(place: str, record: object) -> Prompt:
    # Exports from tables spell an absent field as null.
    fields = {k: v for k, v in record.items() if v is not None} if isinstance(record, dict) else {}
    label = fields.get("category")
    category = printable(str(label)) if isinstance(label, str | int) else None
    match fields:
        case {"turns": [str(text), *_]} | {"prompt": str(text)} if text.strip():
            prompt = Prompt.from_text(place, text, category)
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            prompt = Prompt(place, messages, category)
        case {"turns": _}:
            raise ValueError(f'{place}: "turns" must be a list that starts with a non-empty string')
        case {"prompt": _}:
            raise ValueError(f'{place}: "prompt" must be a non-empty string')
        case {"messages": _}:
            raise ValueError(f'{place}: "messages" must list objects with "role" and "content"')
        case _:
            raise ValueError(f'{place}: expected an object with "turns", "prompt" or "messages"')
    try:
        json.dumps(prompt.messages, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place}: a \\u escape holds half of a surrogate pair") from error
    return prompt


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value
