"""Reads text that is still being written.

A reader is a generator that yields whenever it needs more text. So it reads like a parser of the
whole text, and its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from msgspec import DecodeError, json

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], None]

_MAX_DEPTH = 64
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(
    r'\\(?:["\\/bfnrt]|u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))'
)


class UnreadableError(Exception):
    """The text is not what its reader expects."""


class Cursor:
    def __init__(self, text: str = "", is_final: bool = False) -> None:
        self._text, self._at, self._is_final = text, 0, is_final
        self._since_mark: list[str] = []

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    def feed(self, text: str, is_final: bool) -> None:
        self._text, self._at, self._is_final = self._text[self._at :] + text, 0, is_final

    def mark(self) -> None:
        self._since_mark.clear()

    def rewind(self) -> None:
        """To the mark."""
        self._text, self._at = "".join(self._since_mark) + self._text[self._at :], 0
        self.mark()

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        self._since_mark.append(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """Fewer characters only at the end of the text."""
        while self.unread < count and not self._is_final:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, word: str) -> Reading[bool]:
        """Whether it comes next. It waits only while the text could go either way."""
        while True:
            ahead = self._text[self._at : self._at + len(word)]
            if ahead == word or self._is_final or not word.startswith(ahead):
                return ahead == word
            yield

    def skip(self, word: str) -> Reading[bool]:
        if is_next := (yield from self.sees(word)):
            self.take(len(word))
        return is_next

    def close(self, tag: str) -> Reading[None]:
        """Skips a closing tag, or as much of one as the text ends with."""
        yield from self.space()
        if not (yield from self.skip(tag)) and tag.startswith(
            self._text[self._at : self._at + len(tag)]
        ):
            self.take(self.unread)

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def accept(self, word: str) -> Reading[bool]:
        """As `skip`, after any whitespace."""
        yield from self.space()
        return (yield from self.skip(word))

    def expect(self, word: str) -> Reading[None]:
        if not (yield from self.accept(word)):
            raise UnreadableError

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_span(characters, pieces.append)
        return "".join(pieces)

    def copy_span(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        while True:
            if (run := characters.match(self._text, self._at)) and run[0]:
                emit(self.take(len(run[0])))
            if self.unread or self._is_final:
                return
            yield

    def copy_until(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Returns the marker that comes first, which is left unread, or nothing at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        starts = tuple(marker[:end] for marker in markers for end in range(1, len(marker)))
        while True:
            found, end = pattern.search(self._text, self._at), len(self._text)
            if found:
                end = found.start()
            elif not self._is_final and self._text.endswith(starts, self._at):
                end -= max(len(each) for each in starts if self._text.endswith(each, self._at))
            if end > self._at:
                emit(self.take(end - self._at))
            if found or self._is_final:
                return found[0] if found else ""
            yield


def escaped(text: str) -> str:
    """As it is written inside a JSON string."""
    return json.encode(text)[1:-1].decode()


def copy_json(cursor: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
    """Emits one value as it comes. What it has emitted is always the start of strict JSON."""
    yield from cursor.space()
    opener = yield from cursor.peek()
    if opener == '"':
        yield from _copy_string(cursor, emit)
    elif closer := {"{": "}", "[": "]"}.get(opener):
        if depth == _MAX_DEPTH:
            raise UnreadableError
        emit(cursor.take(1))
        is_first = True
        while not (yield from cursor.accept(closer)):
            if not is_first:
                yield from cursor.expect(",")
                emit(", ")
            if opener == "{":
                yield from _copy_string(cursor, emit)
                yield from cursor.expect(":")
                emit(": ")
            yield from copy_json(cursor, emit, depth + 1)
            is_first = False
        emit(closer)
    else:
        scalar = yield from cursor.span(_SCALAR)
        try:
            json.decode(scalar)  # which refuses NaN and 1e999, as clients do
        except DecodeError:
            raise UnreadableError from None
        emit(scalar)


def read_string(cursor: Cursor) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_string(cursor, pieces.append)
    return json.decode("".join(pieces), type=str)


def _copy_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    """Models write raw newlines, and backslashes that escape nothing. Both are taken literally."""
    yield from cursor.expect('"')
    emit('"')
    while True:
        yield from cursor.copy_span(_UNESCAPED, lambda run: emit(escaped(run)))
        if (yield from cursor.skip('"')):
            return emit('"')
        ahead = yield from cursor.peek(2)
        if not ahead:
            raise UnreadableError
        if ahead == "\\u":
            ahead = yield from cursor.peek(12)  # it may be half of a pair
        escape = _ESCAPE.match(ahead)
        emit(cursor.take(escape.end()) if escape else escaped(cursor.take(1)))
