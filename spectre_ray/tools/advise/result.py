"""The advice as plain data, which is also its JSON."""

from enum import StrEnum

from msgspec import Struct

from spectre_ray.tools.records import Skipped


class Verdict(StrEnum):
    USE = "use it"
    MARGINAL = "marginal"
    DONT = "don't"
    TOO_FEW = "too few"


class Gain(Struct, frozen=True):
    """Over plain decoding."""

    decode: float
    end_to_end: float


class Finding(Struct, frozen=True, kw_only=True):
    """For one drafter, on all the answers or those of one tag. Only `acceptance` is measured."""

    tag: str | None
    answers: int
    acceptance: float
    accepted_length: float | None
    gain: Gain
    copying_gain: Gain  # of `auto` with no drafter
    drafter_gain: float  # end to end, over the better of plain decoding and copying
    drafter_busy_share: float
    drafter_gain_by_concurrency: dict[int, float]
    max_concurrency: int  # of such requests, that a replica runs at once
    gain_ends_at: int | None  # none if it lasts to `max_concurrency`
    verdict: Verdict
    reason: str


class DrafterAdvice(Struct, frozen=True):
    drafter: str
    verdict: Verdict
    reason: str
    overall: Finding | None = None  # none if the two cannot be paired
    tags: list[Finding] = []


class AdviceReport(Struct, frozen=True, kw_only=True):
    format_version: int = 1
    simulated: bool = True
    target: str
    concurrency: int
    logged_as: list[str] = []  # the target's names in the logs
    other_models: dict[str, int] = {}  # the answers left out, by name
    logged_answers: int  # of the target
    answers: int  # that were used
    sampled_answers: int
    prompt_tokens: int
    answer_tokens: int
    tags_left_out: int
    skipped: list[Skipped]
    assumptions: list[str]
    drafters: list[DrafterAdvice]
