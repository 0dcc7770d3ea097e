"""What a target and a drafter say to each other, and how it is framed.

Positions count tokens in the target's sequence. Any message may be lost, repeated or late: an
`Ask` carries everything since the last one that was answered, and rounds only ever go up.
"""

from typing import Annotated, TypeAlias

from msgspec import DecodeError, Meta, Struct, msgpack

from spectre_ray.engine.plan import Draft
from spectre_ray.engine.request import Count, Sampling, Token

PROTOCOL_VERSION = 1
MAX_FRAME_BYTES = 8 << 20

Seconds = Annotated[float, Meta(ge=0, le=3600)]


class _Message(Struct, frozen=True, array_like=True, tag=True):
    session: Count  # never reused under one lease


class Open(_Message, frozen=True):
    """Starts a session. `tokens` are the first `position` tokens, or a compression of them."""

    tokens: Annotated[list[Token], Meta(min_length=1)]
    position: Count
    sampling: Sampling
    propose: bool  # whether drafts must come with their distributions
    cache_salt: bytes


class Ask(_Message, frozen=True):
    """Asks for `count` drafts. With a `count` of 0, only for word that prefill is over."""

    round: Count
    base: Count  # the drafter has confirmed this many committed tokens
    committed: list[Token]  # the rest of them
    assumed: list[Token]  # the draft now being verified, to be taken as accepted
    count: Annotated[int, Meta(ge=0, le=64)]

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
