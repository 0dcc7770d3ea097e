"""Splits an answer, as it streams, into reasoning, text and tool calls."""

import secrets
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from spectre_ray.api.cursor import Cursor, Reading, UnreadableError
from spectre_ray.api.job import Dialect, Json, Tools
from spectre_ray.api.tool_formats import TOOL_FORMATS, ToolFormat

MAX_UNREADABLE_CALLS = 16  # each is read twice, so after these the rest of an answer is text

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False, slots=True)
class Part:
    """A stretch of an answer. The text of a call is its arguments, as JSON."""

    kind: Kind
    name: str = ""
    call_id: str = ""
    is_broken: bool = False  # a call that proved unreadable after some of it had been sent
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Delta(NamedTuple):
    """The event that every wire format is written from: more text for a part."""

    part: Part
    text: str
    is_first: bool


class AnswerParser:
    """What only looks like a call is text. Apart from broken calls, cuts make no difference."""

    def __init__(
        self, dialect: Dialect, tools: Tools | None, buffered: Container[str] = ()
    ) -> None:
        """A call to a `buffered` tool is given out once it is complete, so it is never broken."""
        self.parts: list[Part] = []
        self.calls = 0  # that were read to their end
        self.thought_length: int | None = None  # in characters, once </think> has come
        self.is_thinking = dialect.is_thinking
        self.may_end_thought = True  # until the answer is past its thinking, or has none
        self._tools, self._buffered = tools or Tools({}), buffered
        self._cursor, self._fed = Cursor(), 0
        self._call: Part | None = None
        self._sent: dict[Part, int] = {}  # the pieces that each had before this feed added some
        tool_format = TOOL_FORMATS[dialect.tool_format] if tools and dialect.tool_format else None
        self._reading: Reading[None] | None = self._read(tool_format)

    def feed(self, text: str, is_final: bool) -> list[Delta]:
        if self._reading is None:  # the path of most tokens: nothing but text can follow
            if text and self.parts and (part := self.parts[-1]).kind == "text":
                part.pieces.append(text)
                return [Delta(part, text, False)]
            self._say(text)
        else:
            self._fed += len(text)
            self._cursor.feed(text, is_final)
            if next(self._reading, True):
                self._reading = None
        sent, self._sent = self._sent, {}
        if self._call and self._call.name in self._buffered:
            self._sent[self._call] = sent.pop(self._call, 0)
        return [Delta(part, "".join(part.pieces[n:]), not n) for part, n in sent.items()]

    def _read(self, tool_format: ToolFormat | None) -> Reading[None]:
        cursor, space = self._cursor, ""
        if not self.is_thinking:
            space = yield from cursor.space()
            self.is_thinking = yield from cursor.skip("<think>")
        if self.is_thinking:
            space = ""
            yield from cursor.copy_until(["</think>"], self._think)
            if (yield from cursor.skip("</think>")):
                self.is_thinking, self.thought_length = False, self._fed - cursor.unread
            yield from cursor.space()
        self.may_end_thought = False
        if tool_format:
            yield from self._read_calls(tool_format, space)
        else:
            self._say(space)
        self._say(cursor.take(cursor.unread))

    def _read_calls(self, tool_format: ToolFormat, space: str) -> Reading[None]:
        """`space` is what the answer opened with, which is dropped before a call."""
        cursor, is_at_call, unreadable = self._cursor, False, 0
        for lead in tool_format.leads or [tool_format.opener]:
            is_at_call = is_at_call or (yield from cursor.sees(lead))
        if not is_at_call:
            self._say(space)
        starts = openers = [] if tool_format.leads else [tool_format.opener]
        while is_at_call or (starts and (yield from cursor.copy_until(starts, self._say))):
            cursor.mark()
            try:
                yield from tool_format.read(cursor, self)
                yield from cursor.space()
                starts = openers
            except UnreadableError:
                self._abandon_call()
                cursor.rewind()
                self._say(space * (is_at_call and not self.calls) + cursor.take(1))
                starts, unreadable = [*openers, *tool_format.restarts], unreadable + 1
                if unreadable == MAX_UNREADABLE_CALLS:
                    return
            is_at_call = False

    # What a format calls, as `tool_formats.Calls`.

    def schema(self, name: str) -> Json:
        if name not in self._tools.schemas:
            raise UnreadableError
        return self._tools.schemas[name]

    def is_bound(self, name: str) -> bool:
        return name in self._tools.bound

    def begin(self, name: str) -> None:
        if self._tools.parallel or not self.calls:
            self._call = Part("call", name, "call_" + secrets.token_hex(12))
            self.parts.append(self._call)

    def write(self, arguments: str) -> None:
        if self._call:
            self._add(self._call, arguments)

    def end(self) -> None:
        self.calls += self._call is not None
        self._call = None
        self._cursor.mark()

    def _abandon_call(self) -> None:
        call, self._call = self._call, None
        if call and self._sent.get(call, len(call.pieces)):
            call.is_broken = True
        elif call:
            self._sent.pop(call, None)
            self.parts.pop()

    def _think(self, text: str) -> None:
        self._add(self._last("reasoning"), text)

    def _say(self, text: str) -> None:
        if text:
            self._add(self._last("text"), text)

    def _last(self, kind: Kind) -> Part:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        return self.parts[-1]

    def _add(self, part: Part, text: str) -> None:
        self._sent.setdefault(part, len(part.pieces))
        part.pieces.append(text)
