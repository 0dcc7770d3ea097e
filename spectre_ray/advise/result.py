"""The advice as plain data, which is also its JSON."""

from enum import StrEnum

from msgspec import Struct

FORMAT = 1


class Verdict(StrEnum):
    USE = "use it"
    MARGINAL = "marginal"
    DONT = "don't"


class Gain(Struct, frozen=True):
    """Over plain decoding."""

    decode: float
    end_to_end: float


class Finding(Struct, frozen=True, kw_only=True):
    """For one drafter, on all the examples or those of one tag. Only `acceptance` is measured."""

    tag: str | None
    examples: int
    acceptance: float
    accepted_length: float | None
    gain: Gain
    copying_gain: Gain  # of `auto` with no drafter
    drafter_gain: float  # end to end, over the better of plain decoding and copying
    drafter_busy_share: float
    drafter_gain_by_concurrency: dict[int, float]
    gain_ends_at: int | None  # none if it lasts to the most requests that a replica runs
    verdict: Verdict
    reason: str


class DrafterAdvice(Struct, frozen=True):
    drafter: str
    verdict: Verdict
    reason: str
    overall: Finding | None = None  # none if the two cannot be paired
    tags: list[Finding] = []


class BadRecord(Struct, frozen=True):
    place: str
    reason: str


class Advice(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated: bool = True
    target: str
    concurrency: int
    exchanges: int  # in the logs
    examples: int  # that were used
    sampled_examples: int
    prompt_tokens: int
    answer_tokens: int
    tags_left_out: int
    skipped: list[BadRecord]
    assumptions: list[str]
    drafters: list[DrafterAdvice]
