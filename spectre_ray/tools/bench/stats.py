"""Pure statistics over replies: an arm's summary, and where two texts part."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from spectre_ray.tools.bench.stream import Chunk, Reply

_LEAST_TIMED_SHARE = 0.9


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Summary(Struct, frozen=True, kw_only=True):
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
    drafted: int
    accepted: int
    copied: int
    copied_accepted: int
    rounds: int
    accepted_length: float | None
    copied_share: float | None


def ratio(top: float | None, bottom: float | None) -> float | None:
    """A figure that cannot be computed is None, never zero or infinity."""
    return top / bottom if top is not None and bottom else None


def percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, [50, 90, 99]).tolist()) if values else None


def token_gaps(chunks: Sequence[Chunk]) -> list[float]:
    """One value per token after the first chunk: its chunk's wait, shared among its tokens."""
    return [(b.at_s - a.at_s) / b.tokens for a, b in pairwise(chunks) for _ in range(b.tokens)]


def decode_work(replies: Sequence[Reply]) -> tuple[int, float]:
    """The tokens after each reply's first chunk, and the seconds they took."""
    return sum(r.decode_tokens for r in replies), sum(r.decode_s for r in replies)


def summarise(replies: Sequence[Reply], wall_s: float) -> Summary:
    tokens = sum(r.completion_tokens for r in replies)
    prefills = [(r.prompt_tokens, r.ttft_s) for r in replies if r.prompt_tokens and r.ttft_s]
    counts = [r.speculation for r in replies if r.speculation]
    accepted, rounds = sum(c.accepted for c in counts), sum(c.rounds for c in counts)
    copied, copied_accepted = sum(c.copied for c in counts), sum(c.copied_accepted for c in counts)
    return Summary(
        requests=len(replies),
        completion_tokens=tokens,
        cached_tokens=sum(r.cached_tokens for r in replies),
        wall_s=wall_s,
        decode_tokens_per_s=ratio(*decode_work(replies)),
        end_to_end_tokens_per_s=ratio(tokens, wall_s),
        prefill_tokens_per_s=ratio(sum(n for n, _ in prefills), sum(s for _, s in prefills)),
        ttft_s=percentiles([r.ttft_s for r in replies if r.ttft_s is not None]),
        inter_token_s=_inter_token_s(replies),
        longest_gap_s=max(
            (b.at_s - a.at_s for r in replies for a, b in pairwise(r.chunks)), default=None
        ),
        drafted=sum(c.drafted for c in counts),
        accepted=accepted,
        copied=copied,
        copied_accepted=copied_accepted,
        rounds=rounds,
        accepted_length=1 + (accepted + copied_accepted) / rounds if rounds else None,
        copied_share=ratio(copied_accepted, accepted + copied_accepted) if copied else None,
    )


def _inter_token_s(replies: Sequence[Reply]) -> Percentiles | None:
    """None if chunks of unknown size held several tokens, as a gap is then no token's."""
    timed = sum(1 + sum(chunk.tokens for chunk in r.chunks) for r in replies)  # with the end token
    if timed < _LEAST_TIMED_SHARE * sum(r.completion_tokens for r in replies):
        return None
    return percentiles([gap for r in replies for gap in token_gaps(r.chunks)])


def first_difference(a: str, b: str) -> int | None:
    if a == b:
        return None
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
