"""What a target and a drafter say to each other, and how it is framed.

Positions count tokens in the target's sequence. Any message may be lost, repeated or late: an
`Ask` carries everything since the last one that was answered, and rounds only ever go up.
"""

from bisect import bisect_right
from math import prod
from typing import Annotated, TypeAlias

from msgspec import DecodeError, Meta, Struct, msgpack

from spectre_ray.engine.plan import Chance, Draft
from spectre_ray.engine.request import Count, Sampling, Token

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 8 << 20

Seconds = Annotated[float, Meta(ge=0, le=3600)]

_GRADE_EDGES = (0.3, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
_GRADES = len(_GRADE_EDGES) + 1
_MAX_COUNT = 64


def grade_of(confidence: float) -> int:
    return bisect_right(_GRADE_EDGES, confidence)


class Cutoff(Struct, frozen=True, array_like=True):
    """Lets the drafter end a draft once the rest is too unlikely to be reached."""

    chances: Annotated[list[Chance], Meta(min_length=_GRADES, max_length=_GRADES)]
    """That the target accepts a token, by the grade of the drafter's confidence."""
    floors: Annotated[list[Chance], Meta(max_length=_MAX_COUNT)]
    """For each step, the least product of chances so far at which to take it."""
    guesses: Annotated[int, Meta(ge=0, le=1)] = 0
    """Tokens that come first and are not counted: a look-ahead's guess at the bonus."""

    def ends(self, confidences: list[float]) -> bool:
        counted = confidences[self.guesses :]
        reach = prod(self.chances[grade_of(confidence)] for confidence in counted)
        return bool(counted) and (
            len(counted) >= len(self.floors) or reach < self.floors[len(counted)]
        )


class _Message(Struct, frozen=True, array_like=True, tag=True):
    session: Count  # never reused under one lease


class Open(_Message, frozen=True):
    """Starts a session. `tokens` are the first `position` tokens, or a compression of them."""

    tokens: Annotated[list[Token], Meta(min_length=1)]
    position: Count
    sampling: Sampling
    propose: bool  # whether drafts must come with their distributions
    cache_salt: bytes
    int8: bool = False  # whether the drafter may use its int8 copy


class Ask(_Message, frozen=True):
    """Asks for `count` drafts. With a `count` of 0, only for word that prefill is over."""

    round: Count
    base: Count  # the drafter has confirmed this many committed tokens
    committed: list[Token]  # the rest of them
    assumed: list[Token]  # the draft now being verified, to be taken as accepted
    count: Annotated[int, Meta(ge=0, le=_MAX_COUNT)]
    cutoff: Cutoff | None = None  # with one, the draft may be shorter, and states its confidences

    @property
    def settled(self) -> int:
        return self.base + len(self.committed)

    @property
    def position(self) -> int:
        """Where the first draft goes."""
        return self.settled + len(self.assumed)


class Close(_Message, frozen=True):
    pass


class Reply(_Message, frozen=True):
    round: Count
    position: Count
    draft: Draft
    busy_s: Seconds  # in the steps that made the draft
    latency_s: Seconds  # that, and its time in the drafter's queue
    prefill_token_s: Seconds = 0.0  # if a step had enough tokens to tell


class Pending(_Message, frozen=True):
    """The session is in prefill. This tells a busy drafter from one that cannot be reached."""


class Lost(_Message, frozen=True):
    """The drafter has no such session: it expired, was evicted or never fitted."""


Message: TypeAlias = Open | Ask | Close | Reply | Pending | Lost

_encoder = msgpack.Encoder()
_decoder: msgpack.Decoder[Message] = msgpack.Decoder(Message)


class FrameError(ValueError):
    pass


def encode(message: Message) -> bytes:
    return bytes([PROTOCOL_VERSION]) + _encoder.encode(message)


def decode(frame: bytes) -> Message:
    if frame and frame[0] != PROTOCOL_VERSION:
        raise FrameError(
            f"the peer speaks channel version {frame[0]} and this replica {PROTOCOL_VERSION}; "
            "run the same spectre-ray on both"
        )
    try:
        return _decoder.decode(frame[1:])
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FrameError(f"malformed frame: {error}") from error
