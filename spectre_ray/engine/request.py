"""What goes into the engine and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Token = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
FinishReason = Literal["stop", "length", "error"]
Source = Literal["target", "drafter", "copy"]

ADAPTER_FAULT = "adapter: "
"""Begins an output's error, unless that is its grammar's."""

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct, frozen=True):
    """How tokens are picked. The bounds hold for what arrives from another process."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Count = 0  # 0 keeps every token
    seed: int = 0
    choice: Count = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[Token, Annotated[float, Meta(ge=-100, le=100)]] = {}
    min_tokens: Count = 0
    # The engine fills these in, so that a drafter can apply the rules above as the target does.
    answer_start: Count = 0
    end_tokens: frozenset[Token] = frozenset()
    fingerprint: Annotated[int, Meta(ge=0, lt=2**32)] = 0  # names an emulated model's answer

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def penalises(self) -> bool:
        return self.penalties != (1, 0, 0)

    def likeliest(self, answer_start: int) -> "Sampling":
        """For a drafter that cannot share its target's noise: greedy, with the same penalties."""
        return Sampling(
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            answer_start=answer_start,
        )


WEIGHTS = {"low": 1, "normal": 4, "high": 16}
"""By a key's priority."""


class Tenant(Struct, frozen=True):
    """An API key, as queues know it."""

    name: str = "anonymous"
    weight: Annotated[int, Meta(ge=1)] = WEIGHTS["normal"]  # its share among those that want one


class Request(Struct, frozen=True):
    id: str
    prompt: list[Token]
    max_tokens: int  # the caller keeps the prompt plus this within the model's length
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    speculation: bool = True
    adapter: str | None = None  # its folder
    adapter_stamp: int = 0  # tells apart the weights that the folder has had
    cache_salt: bytes = b""  # requests share cached prefixes only if their salts are equal
    resume: list[Token] = []  # the answer so far, when another replica began it
    prediction: list[Token] = []  # what its client expects the answer to be like
    logprobs: int | None = None  # how many alternatives to report with each token's own
    score_prompt: bool = False
    grammar: str | None = None  # in llguidance's Lark
    show_special_tokens: bool = False
    stop_token_ids: frozenset[Token] = frozenset()
    include_stop: bool = False  # the text keeps the stop string or stop token that ended it
    token_sources: bool = False
    interval_s: float = 0.0  # tokens may be held back this long, to go out together
    tenant: Tenant = Tenant()
    priority: int = 0  # among its tenant's requests; the lowest starts first

    @property
    def has_stops(self) -> bool:
        """Of its own, which are found only as its outputs are made."""
        return bool(self.stop or self.stop_token_ids)


SPECULATION_COUNTS = ("drafted", "accepted", "rounds", "copied", "copied_accepted")


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0  # that verified a draft, of either kind
    copied: int = 0  # from some text; the two above are a drafter's
    copied_accepted: int = 0
    predicted: int = 0  # those of the copies that are from its prediction
    predicted_accepted: int = 0


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """A token's log-probability under the model itself, before any penalty or temperature.

    One output can have a million, so it holds no container and the garbage collector skips it.
    """

    token: int
    logprob: float | None  # none for a prompt's first token


class Score(Logprob, frozen=True):
    """That of a token in the text, with the likeliest tokens for its place."""

    top: Sequence[Logprob] = ()
    # The replica fills these in, and empties `top`.
    spelling: bytes = b""
    top_json: bytes = b""
    is_hidden: bool = False  # the text leaves its token out


class Piece(Struct, frozen=True, gc=False):
    """The text that one token released, and who first proposed the token."""

    text: str
    source: Source


@dataclass(frozen=True)
class Service:
    """How a replica has served a request, for the request log. Equal answers may differ in it."""

    queue_s: float = field(compare=False)  # until it first had a slot
    preemptions: int = field(compare=False)
    drafters: tuple[str, ...] = field(default=(), compare=False)  # that the replica borrows now


class Output(Struct, frozen=True):
    """What some rounds added to a request. `usage` is the total so far."""

    id: str
    tokens: list[int]
    text: str
    usage: Usage
    finish_reason: FinishReason | None = None
    scores: list[Score] = []  # the first output's begin with the prompt's, if those were asked for
    error: str | None = None
    pieces: list[Piece] = []  # one for each token, if they were asked for
    stop_reason: str | int | None = None  # the request's stop string or stop token that ended it
    service: Service | None = None  # in the first output and the last


def merged(outputs: list[Output]) -> Output:
    """Consecutive outputs of one request, as one."""
    if len(outputs) == 1:
        return outputs[0]
    last = outputs[-1]
    return replace(
        outputs[0],
        tokens=[token for output in outputs for token in output.tokens],
        text="".join(output.text for output in outputs),
        scores=[score for output in outputs for score in output.scores],
        pieces=[piece for output in outputs for piece in output.pieces],
        usage=last.usage,
        finish_reason=last.finish_reason,
        error=last.error,
        stop_reason=last.stop_reason,
        service=last.service or outputs[0].service,
    )
