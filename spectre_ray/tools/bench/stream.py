"""Turns the timed events of one streamed chat completion into a reply, without I/O."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from spectre_ray.tools.bench.errors import BenchError


class Speculation(Struct, frozen=True):
    """Drafts from the drafter, drafts copied from the request, and the rounds that had either."""

    drafted: int = 0
    accepted: int = 0
    copied: int = 0
    copied_accepted: int = 0
    rounds: int = 0


class Chunk(Struct, frozen=True, array_like=True):
    """A delivery of tokens, `at_s` seconds after the request was sent."""

    at_s: float
    tokens: int


class Reply(Struct, frozen=True, kw_only=True):
    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    cached_tokens: int
    completion_tokens: int
    ttft_s: float | None
    decode_tokens: int
    decode_s: float
    chunks: list[Chunk]
    chunk_sizes_known: bool
    speculation: Speculation | None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    speculation: Speculation | None = None
    error: object = None

    @property
    def text(self) -> str:
        delta = self.choices[0].delta if self.choices else None
        return (delta.reasoning_content or "") + (delta.content or "") if delta else ""

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None

    @property
    def tokens_so_far(self) -> int:
        return (self.usage.completion_tokens or 0) if self.usage else 0


def read_reply(payloads: Sequence[tuple[float, bytes]]) -> Reply:
    """Assemble a reply from (seconds since the request, payload of a `data:` line) pairs."""
    events = [(at_s, _decode(data)) for at_s, data in payloads if data != b"[DONE]"]
    finishes = [(at_s, event.finish_reason) for at_s, event in events if event.finish_reason]
    if not events:
        raise BenchError("the answer holds no stream events; does this server stream?")
    if not finishes and payloads[-1][1] != b"[DONE]":
        raise BenchError("the stream was cut off before its end")

    sizes_known = all(event.tokens_so_far for _, event in events if event.text)
    if sizes_known:
        chunks = _counted_chunks(events)
    else:
        chunks = [Chunk(at_s, 1) for at_s, event in events if event.text]
    usage = next((event.usage for _, event in reversed(events) if event.usage), _Usage())
    details = usage.prompt_tokens_details or _PromptDetails()
    delivered = sum(chunk.tokens for chunk in chunks)
    total = usage.completion_tokens or delivered

    decode_tokens, decode_s = 0, 0.0
    if chunks:
        # A token that no chunk showed, such as end-of-text, takes its time before the finish.
        end_s = finishes[-1][0] if finishes and total > delivered else chunks[-1].at_s
        decode_s = end_s - chunks[0].at_s
        decode_tokens = total - chunks[0].tokens if decode_s > 0 else 0
    return Reply(
        text="".join(event.text for _, event in events),
        finish_reason=finishes[-1][1] if finishes else None,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=details.cached_tokens or 0,
        completion_tokens=total,
        ttft_s=chunks[0].at_s if chunks else None,
        decode_tokens=decode_tokens,
        decode_s=decode_s,
        chunks=chunks,
        chunk_sizes_known=sizes_known,
        speculation=next((e.speculation for _, e in reversed(events) if e.speculation), None),
    )


def error_text(body: bytes) -> str:
    """The message of an OpenAI error object, or else the start of the body."""
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, msgspec.DecodeError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return " ".join(message.split())[:300]


def _decode(data: bytes) -> _Event:
    try:
        event = msgspec.json.decode(data, type=_Event)
    except (ValueError, msgspec.DecodeError) as error:
        raise BenchError(f"the server sent an unreadable chunk ({error})") from error
    if event.error is not None:
        raise BenchError(f"the stream ended with an error: {error_text(data)}")
    return event


def _counted_chunks(events: Sequence[tuple[float, _Event]]) -> list[Chunk]:
    """A chunk with no text still counts: its tokens may be held back for a stop string."""
    chunks, seen = [], 0
    for at_s, event in events:
        if event.choices and event.tokens_so_far > seen:
            chunks.append(Chunk(at_s, event.tokens_so_far - seen))
            seen = event.tokens_so_far
    return chunks
