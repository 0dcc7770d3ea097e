"""A streamed chat completion as its client timed it, and the figures of many. No I/O."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import msgspec
from msgspec import Struct, structs

from spectre_ray.tools import ToolError
from spectre_ray.tools.measurement import Percentiles, percentiles, ratio, summed

_LEAST_TIMED_SHARE = 0.9


class DraftCounts(Struct, frozen=True):
    """Drafts from the drafter, drafts copied from the request, and the rounds that had either."""

    drafted: int = 0
    accepted: int = 0
    copied: int = 0
    copied_accepted: int = 0
    rounds: int = 0

    @property
    def mean_length(self) -> float | None:
        return 1 + (self.accepted + self.copied_accepted) / self.rounds if self.rounds else None


class Chunk(Struct, frozen=True, array_like=True):
    """A delivery of tokens, `at_s` seconds after the request was sent."""

    at_s: float
    tokens: int


class Completion(Struct, frozen=True, kw_only=True):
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
    speculation: DraftCounts | None


class Summary(DraftCounts, frozen=True, kw_only=True):
    requests: int
    completion_tokens: int
    cached_tokens: int
    wall_s: float
    decode_tokens_per_s: float | None
    end_to_end_tokens_per_s: float | None
    prefill_tokens_per_s: float | None
    ttft_s: Percentiles | None
    inter_token_s: Percentiles | None
    longest_gap_s: float | None
    accepted_length: float | None
    copied_share: float | None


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
    speculation: DraftCounts | None = None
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


def read_completion(payloads: Sequence[tuple[float, str]]) -> Completion:
    """From each event's seconds since the request, and its data."""
    events = [(at_s, _decode(data)) for at_s, data in payloads if data != "[DONE]"]
    finishes = [(at_s, event.finish_reason) for at_s, event in events if event.finish_reason]
    if not events:
        raise ToolError("the answer holds no stream events; does this server stream?")
    if not finishes and payloads[-1][1] != "[DONE]":
        raise ToolError("the stream was cut off before its end")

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
    return Completion(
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


def error_message(body: str) -> str | None:
    """Of an OpenAI error object."""
    with suppress(ValueError, msgspec.DecodeError, KeyError, TypeError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return None


def error_text(body: str) -> str:
    return " ".join((error_message(body) or body).split())[:300]


def _decode(data: str) -> _Event:
    try:
        event = msgspec.json.decode(data, type=_Event)
    except (ValueError, msgspec.DecodeError) as error:
        raise ToolError(f"the server sent an unreadable chunk ({error})") from error
    if event.error is not None:
        raise ToolError(f"the stream ended with an error: {error_text(data)}")
    return event


def _counted_chunks(events: Sequence[tuple[float, _Event]]) -> list[Chunk]:
    """A chunk with no text still counts: its tokens may be held back for a stop string."""
    chunks, seen = [], 0
    for at_s, event in events:
        if event.choices and event.tokens_so_far > seen:
            chunks.append(Chunk(at_s, event.tokens_so_far - seen))
            seen = event.tokens_so_far
    return chunks


def token_gaps(chunks: Sequence[Chunk]) -> list[float]:
    """One value per token after the first chunk: its chunk's wait, shared among its tokens."""
    return [(b.at_s - a.at_s) / b.tokens for a, b in pairwise(chunks) for _ in range(b.tokens)]


def decode_work(replies: Sequence[Completion]) -> tuple[int, float]:
    """The tokens after each reply's first chunk, and the seconds they took."""
    return sum(r.decode_tokens for r in replies), sum(r.decode_s for r in replies)


def summarise(replies: Sequence[Completion], wall_s: float) -> Summary:
    tokens = sum(r.completion_tokens for r in replies)
    prefills = [(r.prompt_tokens, r.ttft_s) for r in replies if r.prompt_tokens and r.ttft_s]
    counts = summed(DraftCounts, (r.speculation for r in replies))
    taken = counts.accepted + counts.copied_accepted
    return Summary(
        requests=len(replies),
        completion_tokens=tokens,
        cached_tokens=sum(r.cached_tokens for r in replies),
        wall_s=wall_s,
        decode_tokens_per_s=ratio(*decode_work(replies)),
        end_to_end_tokens_per_s=ratio(tokens, wall_s),
        prefill_tokens_per_s=ratio(sum(n for n, _ in prefills), sum(s for _, s in prefills)),
        ttft_s=percentiles(r.ttft_s for r in replies),
        inter_token_s=_inter_token_s(replies),
        longest_gap_s=max(
            (b.at_s - a.at_s for r in replies for a, b in pairwise(r.chunks)), default=None
        ),
        accepted_length=counts.mean_length,
        copied_share=ratio(counts.copied_accepted, taken) if counts.copied else None,
        **structs.asdict(counts),
    )


def _inter_token_s(replies: Sequence[Completion]) -> Percentiles | None:
    """None if chunks of unknown size held several tokens, as a gap is then no token's."""
    timed = sum(1 + sum(chunk.tokens for chunk in r.chunks) for r in replies)  # with the end token
    if timed < _LEAST_TIMED_SHARE * sum(r.completion_tokens for r in replies):
        return None
    return percentiles([gap for r in replies for gap in token_gaps(r.chunks)])
