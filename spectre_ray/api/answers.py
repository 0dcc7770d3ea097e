"""Reads the outputs of a request's jobs as answers, for a wire format to write."""

import asyncio
import math
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Container, Sequence

from msgspec import json
from msgspec.structs import replace

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Dialect, Job, Json, Taken
from spectre_ray.api.logprobs import ChatLogprobs, TextLogprobs
from spectre_ray.api.parsing import AnswerParser, Delta, Part
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Usage, merged

Arrivals = AsyncIterator[tuple[int, Output]]

_SCORES_A_TURN = 1024  # of the event loop: a few milliseconds of work
_INLINE_TOKENS = 2048  # a longer answer is parsed in a thread


class ParsedAnswer:
    """One job's, as far as it has come."""

    def __init__(self, job: Job, buffered: Container[str]) -> None:
        self.job, self._buffered = job, buffered
        self.last = Output("", [], "", Usage())
        self.logprobs = ChatLogprobs() if isinstance(job.prompt, Chat) else TextLogprobs()
        self._dialect = Dialect()
        self._parser: AnswerParser | None = None
        self._characters = 0
        self._thought_tokens: int | None = None

    @property
    def parts(self) -> list[Part]:
        return self._parser.parts if self._parser else []

    @property
    def has_called(self) -> bool:
        """It ended by itself, with a call for its client to make."""
        return self.last.finish_reason == "stop" and bool(self._parser and self._parser.calls)

    @property
    def reasoning_tokens(self) -> int:
        """With the markers around them."""
        if self._parser and self._parser.is_thinking:
            return self.last.usage.completion_tokens
        has_thought = self._parser and self._parser.thought_length is not None
        return (self._thought_tokens or 0) if has_thought else 0

    def read(self, output: Output) -> list[Delta]:
        """Only a chat's text is parsed."""
        self.last = output
        if self._parser is None:
            if not isinstance(self.job.prompt, Chat):
                return []
            self._dialect = output.dialect if isinstance(output, Taken) else self._dialect
            self._parser = AnswerParser(self._dialect, self.job.tools, self._buffered)
        may_end_thought = self._parser.may_end_thought
        deltas = self._parser.feed(output.text, output.finish_reason is not None)
        if may_end_thought and self._thought_tokens is None:
            self._count_thought(output, self._parser.thought_length)
        return deltas

    def _count_thought(self, output: Output, thought_length: int | None) -> None:
        before, end = output.usage.completion_tokens - len(output.tokens), self._dialect.thought_end
        if end is not None and end in output.tokens:
            self._thought_tokens = before + output.tokens.index(end) + 1
        elif thought_length is not None:  # a marker of several tokens is placed by its text
            share = (thought_length - self._characters) * len(output.tokens) / len(output.text)
            self._thought_tokens = before + math.ceil(share)
        self._characters += len(output.text)


class Writer(ABC):
    """A wire format's response to one request, whole or as server-sent events."""

    def __init__(self, id_prefix: str, jobs: Sequence[Job], buffered: Container[str] = ()) -> None:
        """`buffered` names the tools whose calls a stream sends whole."""
        self.id = id_prefix + secrets.token_hex(12)
        self.answers = [ParsedAnswer(job, buffered) for job in jobs]
        self.labels: Json = {}  # for the response and for each of its chunks
        self.notes: Json = {}  # for the response, and for the start of its stream
        self._scores_in_turn = 0

    @abstractmethod
    def body(self) -> Json:
        """Once every answer is complete."""

    @abstractmethod
    def chunk(self, index: int, deltas: list[Delta]) -> bytes:
        """The events, if any, for what an answer has just read."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes: ...

    async def whole(self, arrivals: Arrivals) -> bytes:
        outputs, tokens = defaultdict(list), 0
        async for index, output in arrivals:
            if output.scores:
                await self._add_scores(index, output)
                output = replace(output, scores=[])
            outputs[index].append(output)
            tokens += len(output.tokens)

        def write() -> bytes:
            for index, run in outputs.items():
                self._read(index, merged(run))
            return json.encode(self.body())

        return write() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(write)

    async def events(
        self, early: list[tuple[int, Output]], rest: Arrivals
    ) -> AsyncGenerator[bytes, None]:
        """One write for each output of each answer, however many tokens it has."""
        try:
            yield b"".join([await self._chunk(index, output) for index, output in early])
            async for index, output in rest:
                if chunk := await self._chunk(index, output):
                    yield chunk
        except ApiError as error:
            yield self.ending(error)
        else:
            yield self.ending(None)

    def speculation(self) -> Json:
        usages = [answer.last.usage for answer in self.answers]
        return {name: sum(getattr(each, name) for each in usages) for name in SPECULATION_COUNTS}

    async def _chunk(self, index: int, output: Output) -> bytes:
        if output.scores:
            await self._add_scores(index, output)
        return self.chunk(index, self._read(index, output))

    def _read(self, index: int, output: Output) -> list[Delta]:
        if isinstance(output, Taken):
            if output.is_emulated:
                self.labels["emulated"] = True
            if output.dialect.unenforced:
                self.notes["unenforced"] = output.dialect.unenforced
        return self.answers[index].read(output)

    async def _add_scores(self, index: int, output: Output) -> None:
        for start in range(0, len(output.scores), _SCORES_A_TURN):
            scores = output.scores[start : start + _SCORES_A_TURN]
            self.answers[index].logprobs.add(scores)
            self._scores_in_turn += len(scores)
            if self._scores_in_turn >= _SCORES_A_TURN:
                self._scores_in_turn = 0
                await asyncio.sleep(0)


class PartWriter(Writer):
    """For a format that has one answer, and opens and closes each of its parts with an event."""

    def __init__(self, id_prefix: str, jobs: Sequence[Job], buffered: Container[str] = ()) -> None:
        super().__init__(id_prefix, jobs, buffered)
        (self.answer,) = self.answers
        self.position = -1  # of the open part
        self._has_started = False

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def open(self, part: Part) -> bytes: ...

    @abstractmethod
    def extend(self, part: Part, text: str) -> bytes: ...

    @abstractmethod
    def close(self, part: Part) -> bytes: ...

    def chunk(self, index: int, deltas: list[Delta]) -> bytes:
        events = [] if self._has_started else [self.start()]
        self._has_started = True
        for part, text, is_first in deltas:
            if is_first:
                events.append(self._close_open_part())
                self.position += 1
                events.append(self.open(part))
            events.append(self.extend(part, text))
        if self.answer.last.finish_reason:
            events.append(self._close_open_part())
        return b"".join(events)

    def _close_open_part(self) -> bytes:
        return self.close(self.answer.parts[self.position]) if self.position >= 0 else b""


def named_event(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.encode({"type": kind} | fields))
