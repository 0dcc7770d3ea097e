"""What a target and a drafter say to each other, and how it is framed.

A round takes one frame of arrays each way, with an entry for each row. Positions count tokens in
the target's sequence. Any message may be lost, repeated or late: an `Ask` carries everything since
the last one that was answered, and rounds only ever go up.
"""

from typing import Annotated, Any, TypeAlias, get_args

import numpy as np
from msgspec import DecodeError, Meta, Struct, msgpack

from spectre_ray.engine.plan import PROPOSAL_TOKENS, Proposals
from spectre_ray.engine.request import Count, Sampling
from spectre_ray.engine.slots import (
    COLUMNS,
    MAX_REQUESTS,
    MAX_RUN,
    Grades,
    Ints,
    Reals,
    Tokens,
)
from spectre_ray.models.turns import Turn

PROTOCOL_VERSION = 4
MAX_FRAME_BYTES = 8 << 20

Seconds = Annotated[float, Meta(ge=0, le=3600)]
Price = Annotated[float, Meta(ge=0, le=1e9)]

_GRADE_EDGES = np.array([0.3, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995])
GRADES = len(_GRADE_EDGES) + 1
_MOST_POSITIONS = 2**31


class FrameError(ValueError):
    pass


def grades_of(confidences: Reals) -> Grades:
    """How sure a drafter is of each token, in the classes whose chances a target learns."""
    return _GRADE_EDGES.searchsorted(confidences, "right").astype(np.uint8)


def rows_of(sessions: Ints) -> Ints:
    """A session's id is a multiple of `MAX_REQUESTS`, never reused, plus its slot at the target."""
    return sessions % MAX_REQUESTS


class Cutoff(Struct, frozen=True, array_like=True):
    """Lets a drafter end a draft once another step is not worth its time. Prices are in tokens."""

    steps: Annotated[int, Meta(ge=1, le=MAX_RUN)]
    """To take if it runs them all with one wait, and so cannot look in between."""
    chances: Reals  # that the target accepts a token, by grade
    shares: Reals  # of tokens that have each grade
    token_price: Price  # of a place in the target's pass
    step_price: Price

    def worth(self, grades: Grades, counts: Ints) -> Reals:
        """Of one more token for each row, after the `counts` that have these grades."""
        is_drafted = COLUMNS[: grades.shape[1]] < counts[:, None]
        reach = self.chances[grades].prod(axis=1, where=is_drafted)
        gains: Reals = np.maximum(reach[:, None] * self.chances - self.token_price, 0) @ self.shares
        return gains

    def check(self) -> None:
        _require(len(self.chances) == len(self.shares) == GRADES, "a chance for each grade")
        odds = np.concatenate([self.chances, self.shares])
        _require(odds.min() >= 0 and odds.max() <= 1, "chances from 0 to 1")


class Spelling(Struct, frozen=True, array_like=True):
    """The text of a message's tokens, for a peer with another vocabulary."""

    sizes: Tokens  # of each, in bytes
    text: bytes

    def check(self, tokens: Tokens) -> None:
        is_whole = len(self.sizes) == len(tokens) and self.sizes.sum() == len(self.text)
        _require(is_whole and self.sizes.min(initial=0) >= 0, "a spelling for each token")


class _Message(Struct, frozen=True, array_like=True, tag=True):
    def check(self) -> None:
        """Raises unless its arrays agree. They need not be true."""


class Open(_Message, frozen=True):
    """Starts a session, and its prefill. `tokens` are the first `position`, or a compression."""

    session: Annotated[int, Meta(ge=0, lt=2**62)]
    tokens: Tokens
    position: Count
    sampling: Sampling
    propose: bool  # whether drafts must come with their distributions
    cache_salt: bytes
    int8: bool = False  # whether the drafter may use its int8 copy
    turns: list[Turn] = []  # the text of `tokens`, for a drafter with another vocabulary

    def check(self) -> None:
        _require(0 < len(self.tokens) <= self.position and self.tokens.min() >= 0, "a context")


class Ask(_Message, frozen=True):
    """Asks for `counts` drafts. With all of them 0, only for word that prefill is over."""

    round: Count
    sessions: Ints  # in the order of their rows
    bases: Ints  # the drafter has confirmed this many committed tokens
    committed: Ints  # how many follow those
    assumed: Ints  # how many follow those: the draft being verified, to be taken as accepted
    counts: Ints
    tokens: Tokens  # each row's committed and assumed ones, row after row
    graded: bool = False  # whether the reply must grade its tokens
    cutoff: Cutoff | None = None  # with one, drafts may be shorter
    looks_ahead: bool = False  # or else the target waits for the reply
    spelling: Spelling | None = None

    def check(self) -> None:
        _check_sessions(self.sessions, self.bases, self.committed, self.assumed, self.counts)
        table = np.array([self.bases, self.committed, self.assumed, self.counts])
        _require(table.min() >= 0 and table.max() < _MOST_POSITIONS, "positions in range")
        _require(table[2:].max() <= MAX_RUN, f"at most {MAX_RUN} drafts")
        _require(self.counts.all() or not self.counts.any(), "drafts for all rows or none")
        _require(table[1:3].sum() == len(self.tokens), "its rows' tokens")
        _require(self.tokens.min(initial=0) >= 0, "token ids")
        if self.cutoff:
            _require(self.graded, "grades for its cutoff")
            self.cutoff.check()
        if self.spelling:
            self.spelling.check(self.tokens)


class Close(_Message, frozen=True):
    sessions: Ints

    def check(self) -> None:
        _check_sessions(self.sessions)


class Reply(_Message, frozen=True):
    """Answers the rows of an ask that no later one has superseded. Its tables are flat."""

    round: Count
    sessions: Ints
    counts: Ints
    tokens: Tokens  # [rows, width]
    grades: Grades  # likewise
    busy_s: Seconds  # in the steps that made the drafts
    latency_s: Seconds  # that, and their time in the drafter's queue
    proposal_tokens: Tokens | None = None  # [rows, width, PROPOSAL_TOKENS]
    proposal_chances: Reals | None = None
    spelling: Spelling | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sessions), len(self.tokens) // len(self.sessions)

    @property
    def proposals(self) -> Proposals | None:
        if self.proposal_tokens is None or self.proposal_chances is None:
            return None
        shape = *self.shape, PROPOSAL_TOKENS
        return Proposals(self.proposal_tokens.reshape(shape), self.proposal_chances.reshape(shape))

    def check(self) -> None:
        _check_sessions(self.sessions, self.counts)
        rows, width = self.shape
        _require(rows * width == len(self.tokens) == len(self.grades), "a table of tokens")
        _require(0 < self.counts.min() <= self.counts.max() <= width <= MAX_RUN, "drafts that fit")
        _require(self.tokens.min() >= 0 and self.grades.max() < GRADES, "token ids and grades")
        for part in (self.proposal_tokens, self.proposal_chances):
            if part is not None:
                _require(len(part) == len(self.tokens) * PROPOSAL_TOKENS, "a table of proposals")
                _require(part.min() >= 0 and part.max() < _MOST_POSITIONS, "proposals in range")
        if self.spelling:
            self.spelling.check(self.tokens)


class Ready(_Message, frozen=True):
    """These sessions have run their first `positions` tokens. With none, it tells a drafter that
    is busy from one that cannot be reached."""

    sessions: Ints
    positions: Ints
    prefill_token_s: Seconds = 0.0  # if a step had enough tokens to tell

    def check(self) -> None:
        _require(len(self.sessions) == len(self.positions) <= MAX_REQUESTS, "a position for each")


class Lost(_Message, frozen=True):
    """The drafter has no such sessions: they expired, were evicted or never fitted."""

    sessions: Ints

    def check(self) -> None:
        _require(len(self.sessions) <= MAX_REQUESTS, "no more sessions than slots")


Message: TypeAlias = Open | Ask | Close | Reply | Ready | Lost


def encode(message: Message) -> bytes:
    return bytes([PROTOCOL_VERSION]) + _encoder.encode(message)


def decode(frame: bytes) -> Message:
    if frame and frame[0] != PROTOCOL_VERSION:
        raise FrameError(
            f"the peer speaks channel version {frame[0]} and this replica {PROTOCOL_VERSION}; "
            "run the same spectre-ray on both"
        )
    try:
        message = _decoder.decode(frame[1:])
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FrameError(f"malformed frame: {error}") from error
    message.check()
    return message


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise FrameError(f"malformed frame: it must have {what}")


def _check_sessions(sessions: Ints, *columns: Ints) -> None:
    rows = rows_of(sessions)
    _require(len(rows) and (rows[1:] > rows[:-1]).all(), "some rows, each once and in order")
    _require(all(len(column) == len(rows) for column in columns), "an entry for each row")


_DTYPES = {kind: np.dtype(get_args(get_args(kind)[1])[0]) for kind in (Ints, Tokens, Grades, Reals)}
_encoder = msgpack.Encoder(enc_hook=np.ndarray.tobytes)
_decoder: msgpack.Decoder[Message] = msgpack.Decoder(
    Message, dec_hook=lambda kind, data: np.frombuffer(data, _DTYPES[kind])
)
