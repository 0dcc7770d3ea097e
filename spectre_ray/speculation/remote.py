"""A drafter as its target sees it: this end of the protocol, for one lease. No socket, no clock."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import (
    Ask,
    Close,
    Cutoff,
    Lost,
    Message,
    Open,
    Ready,
    Reply,
    rows_of,
)
from spectre_ray.controller.breaker import Breaker, BreakerState, patience_s
from spectre_ray.controller.rounds import Draft, Exchange, Guesses, Prefills
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.slots import COLUMNS, MAX_REQUESTS, MAX_RUN, Ints, Mask, Slots
from spectre_ray.speculation import compression
from spectre_ray.speculation.compression import compressed_length
from spectre_ray.speculation.settings import Borrowing, Compression, Verification
from spectre_ray.speculation.translation import Language

logger = logging.getLogger(__name__)

RETRY_S = 1.0
"""Between asking after sessions that are in prefill, and before reopening a lost one."""

UNREACHABLE_S = 5.0
"""A drafter that says nothing at all about its new sessions for this long has missed a deadline."""

MAX_BACKLOG = MAX_RUN + 8
"""A drafter that is more tokens behind than this catches up before anyone waits for it."""

_CROWDED_S = 60.0


class _Asked(NamedTuple):
    ask: Ask
    rows: Ints
    length: Ints  # that each row will have if its draft is to be of use
    backlog: int  # tokens that the drafter must run first, over all rows
    at: float
    deadline: float


class _Answer(NamedTuple):
    """A reply, read as far as it can be before the pass has ended."""

    places: Ints | slice  # of its rows, in the ask
    draft: Draft
    steps: int
    run: int  # tokens, by the drafter
    busy_s: float
    latency_s: float


class RemoteDrafter:
    """Its arrays are by the target's slot. One ask for drafts is outstanding at a time."""

    def __init__(
        self,
        lease: Lease,
        settings: Borrowing,
        slots: Slots,
        send: Callable[[Message], None],
        numbers: Iterator[int],
        language: Language | None = None,
    ) -> None:
        """`numbers` rise, and name its sessions. `language` is ours, if the drafter has another."""
        self.lease, self._language = lease, language
        self.breaker = Breaker(settings.breaker_misses, settings.breaker_rounds)
        self._settings, self._slots, self._send = settings, slots, send
        self._length, self._serial = slots.length[: slots.requests], slots.serial[: slots.requests]
        self._session = np.full(MAX_REQUESTS, -1)
        self._owner = np.full_like(self._length, -1)  # the serial of a session's request
        self._is_ready = np.zeros(slots.requests, np.bool_)  # its prefill is over
        self._proposes = np.zeros(slots.requests, np.bool_)
        self._confirmed = np.zeros_like(self._length)  # committed tokens that it is known to have
        self._seen = np.zeros_like(self._length)  # about how many it has run
        self._end = np.zeros_like(self._length)  # the position at which its window is full
        self._asked: _Asked | None = None
        self._reply: _Answer | None = None
        self._numbers, self._round = numbers, 0
        self._crowded_until = -math.inf  # it has lately had no room for a whole context
        self._token_latency_s, self._prefill_token_s = RunningMean(memory=8), RunningMean(memory=8)
        self._transit_s = RunningMean(memory=16)  # both ways, of replies that were not left unread
        self._full_until, self._silent_since, self._retry_at = -math.inf, math.inf, math.inf

    @property
    def has_session(self) -> Mask:
        has: Mask = self._owner == self._serial
        return has

    @property
    def can_draft(self) -> Mask:
        return self._is_ready & self.has_session & (self._length - self._seen <= MAX_BACKLOG)

    @property
    def is_behind(self) -> Mask:
        return self._is_ready & self.has_session & (self._length - self._seen > MAX_BACKLOG)

    @property
    def is_prefilling(self) -> bool:
        return bool((self.has_session & ~self._is_ready).any())

    # Sessions

    def configure(self, settings: Borrowing) -> None:
        """A session keeps the terms that it was opened on, so new terms close them all."""
        old, self._settings = self._settings, settings
        self.breaker.max_misses = settings.breaker_misses
        self.breaker.hold_rounds = settings.breaker_rounds
        if (old.verification, old.compression) != (settings.verification, settings.compression):
            self.close_all()

    def tend(self, room: Ints, in_prefill: Mask, now: float) -> None:
        """Closes the sessions of no more use, and keeps in touch with those in prefill.

        `room` is for each request's drafts, and 0 for one that may have none.
        """
        is_of_use = self.has_session & (room > 0) & (self._length + self._reach(room) <= self._end)
        self._close(((self._owner >= 0) & ~is_of_use).nonzero()[0])
        if now >= self._retry_at:
            self._retry_at = math.inf
            self._ask_after((is_of_use & (in_prefill | ~self._is_ready)).nonzero()[0], now)
        if now >= self._silent_since + UNREACHABLE_S:
            self._silent_since = math.inf
            if is_of_use.any():
                self._count_miss(f"silent for {UNREACHABLE_S:.0f} s: is its channel reachable?")

    def could_open(self, room: Ints, now: float) -> Mask:
        """The requests whose context, compressed if need be, leaves the drafter room for drafts."""
        length, window = self._length, self.lease.window
        if self._settings.compression is not Compression.OFF:
            length = compressed_length(length, window)
        has_room = self.breaker.state is not BreakerState.OPEN and now >= self._full_until
        could: Mask = (length + self._reach(room) <= window) & has_room
        could[self.lease.max_sessions :] = False
        return could

    def prefills(self, rows: Ints, room: Ints, cached: Ints) -> Prefills:
        """Its prefix cache is taken to be much like ours, which had `cached` of their tokens."""
        length, is_open = self._length[rows], self.has_session[rows]
        unseen = length - np.where(is_open, self._seen[rows], cached)
        shortest = np.minimum(unseen, compressed_length(length, self.lease.window))
        if (mode := self._settings.compression) is Compression.ON:
            unseen = np.where(is_open, unseen, shortest)
        compressed = np.where(is_open | (mode is Compression.OFF), unseen, shortest)
        token_s, has_rows = self._prefill_token_s.value, bool(self.can_draft.any())
        return Prefills(room, unseen, compressed, token_s, self.is_prefilling, has_rows)

    def open(
        self, row: int, room: int, salt: bytes, compress: bool, int8: bool, now: float
    ) -> None:
        """`compress` holds if the settings leave that open."""
        length, window, mode = int(self._length[row]), self.lease.window, self._settings.compression
        context, sampling = self._slots.tokens[row, :length].copy(), self._slots.sampling[row]
        compress |= now < self._crowded_until or bool(length + self._reach(room) > window)
        if mode is Compression.ON or (mode is Compression.AUTO and compress):
            context = compression.compress(context, window)
        propose = self._settings.verification is Verification.REJECTION and not sampling.greedy
        propose &= not self._language  # its distribution is over other tokens
        turns = self._language.turns(context) if self._language else []

        self._session[row] = session = next(self._numbers) * MAX_REQUESTS + row
        self._owner[row], self._is_ready[row] = self._serial[row], False
        self._confirmed[row], self._proposes[row] = length, propose
        self._end[row] = length + window - len(context)
        self._send(Open(session, context, length, sampling, propose, salt, int8, turns))
        self._expect_word(now)

    def catch_up(self, rows: Ints, now: float) -> None:
        """Has the drafter run the committed tokens. The rows are not ready until it has."""
        self._is_ready[rows] = False
        self._ask_after(rows, now)

    def close_all(self) -> None:
        self._close((self._owner >= 0).nonzero()[0])

    # Drafts

    def ask(
        self,
        rows: Ints,
        counts: Ints,
        assumed: Ints | None,
        graded: bool,
        cutoff: Cutoff | None,
        pass_s: float,
        now: float,
    ) -> int:
        """Asks for up to `counts` tokens. It is a look-ahead if it follows `assumed` drafts.

        Returns how many rows had room for any.
        """
        length, looks_ahead = self._length[rows], assumed is not None
        assumed = np.zeros_like(rows) if assumed is None else assumed
        counts = np.minimum(counts, self._end[rows] - length - assumed)
        if len(able := (counts > 0).nonzero()[0]) < len(rows):
            rows, length, assumed, counts = rows[able], length[able], assumed[able], counts[able]
        if len(rows):
            ask = self._ask(rows, assumed, counts, graded, cutoff, looks_ahead)
            backlog = np.maximum(length + assumed - 1 - self._seen[rows], 0)
            self._seen[rows] = length
            token_s = self._token_latency_s.value
            expected_s = token_s and token_s * int((counts + backlog).max())
            deadline = now + patience_s(expected_s, pass_s)
            due = length + assumed + looks_ahead
            self._asked = _Asked(ask, rows, due, int(backlog.sum()), now, deadline)
            self._reply = None
        return len(rows)

    def receive(self, message: Message, now: float, listening_since: float = math.inf) -> None:
        self._silent_since = math.inf
        match message:
            case Reply() if self._asked and not self._reply and self._answers(message, self._asked):
                self._reply = self._read(message, self._asked)
                self.breaker.count_reply()
                if listening_since <= (soonest := self._asked.at + message.latency_s) <= now:
                    self._transit_s.add(now - soonest)
            case Ready():
                is_ours = self._is_ours(message.sessions)
                rows, positions = rows_of(message.sessions[is_ours]), message.positions[is_ours]
                self._seen[rows] = positions.clip(self._confirmed[rows], self._length[rows])
                self._confirmed[rows], self._is_ready[rows] = self._seen[rows], True
                if message.prefill_token_s:
                    self._prefill_token_s.add(message.prefill_token_s)
            case Lost() if len(rows := rows_of(message.sessions[self._is_ours(message.sessions)])):
                self._session[rows] = self._owner[rows] = -1
                self._full_until = now + RETRY_S
                if not self._is_ready[rows].all():
                    self._crowded_until = now + _CROWDED_S

    @property
    def awaited_until(self) -> float | None:
        """If a reply is outstanding."""
        return self._asked.deadline if self._asked and not self._reply else None

    @property
    def deadline(self) -> float | None:
        """Until when to wait, if a reply is outstanding that some row could still use."""
        asked, until = self._asked, self.awaited_until
        return until if asked and until and self._is_wanted(asked).any() else None

    def take(self, waited_s: float, now: float) -> Exchange | None:
        """Ends the outstanding ask. If its `deadline` still stands, that is a miss."""
        asked, reply, is_missed = self._asked, self._reply, self.deadline is not None
        self._asked = self._reply = None
        if asked and is_missed:
            self._token_latency_s = RunningMean(memory=8)  # it was wrong, so be patient next time
            self._count_miss(f"no draft within {1000 * (asked.deadline - asked.at):.0f} ms")
            return Exchange(self.lease.id, waited_s, now - asked.at)
        if not (asked and reply):
            return None

        rows, tokens, counts, grades, proposals = reply.draft
        usable, first, guesses = (
            self._is_wanted(asked)[reply.places],
            int(asked.ask.looks_ahead),
            None,
        )
        if asked.ask.looks_ahead:
            is_right = tokens[:, 0] == self._slots.tokens[rows, self._length[rows] - 1]
            guesses = Guesses(rows[usable], grades[usable, 0], is_right[usable])
            usable &= is_right
        usable &= counts > first
        draft = None
        if len(kept := usable.nonzero()[0]):
            table = tokens[kept, first:], counts[kept] - first, grades[kept, first:]
            draft = Draft(
                rows[kept], *table, proposals and proposals.part(kept, slice(first, None))
            )
        answered_s = reply.latency_s + (self._transit_s.value or 0.0)
        elapsed_s = answered_s if asked.ask.looks_ahead else now - asked.at
        work = reply.steps, reply.run, reply.busy_s
        return Exchange(self.lease.id, waited_s, elapsed_s, *work, draft, guesses)

    def _read(self, reply: Reply, asked: _Asked) -> _Answer:
        """Notes how far the drafter has got."""
        ask, steps = asked.ask, int(reply.counts.max())
        is_whole = len(reply.sessions) == len(ask.sessions)
        places = slice(None) if is_whole else asked.rows.searchsorted(rows_of(reply.sessions))
        rows, settled = asked.rows[places], (ask.bases + ask.committed)[places]
        is_live = self._is_live(asked)[places]
        self._confirmed[rows[is_live]] = settled[is_live]
        self._seen[rows[is_live]] = (settled + ask.assumed[places] + reply.counts)[is_live]
        self._token_latency_s.add(reply.latency_s / steps)

        tokens, grades = reply.tokens.reshape(reply.shape), reply.grades.reshape(reply.shape)
        draft = Draft(rows, tokens, reply.counts, grades, reply.proposals)
        if self._language:
            draft = Draft(rows, *self._language.drafts(reply, ask.counts[places]))
        run = int(reply.counts.sum()) + asked.backlog
        return _Answer(places, draft, steps, run, reply.busy_s, reply.latency_s)

    def _is_ours(self, sessions: Ints) -> Mask:
        is_ours: Mask = (sessions >= 0) & (self._session[rows_of(sessions)] == sessions)
        return is_ours

    def _is_live(self, asked: _Asked) -> Mask:
        is_same: Mask = self._session[asked.rows] == asked.ask.sessions
        return is_same & self.has_session[asked.rows]

    def _is_wanted(self, asked: _Asked) -> Mask:
        """A look-ahead is of use only if all that it assumed was accepted, and a bonus added."""
        is_due: Mask = self._length[asked.rows] == asked.length
        return is_due & self._is_live(asked)

    def _answers(self, reply: Reply, asked: _Asked) -> bool:
        """Whether it is a sound reply to that very ask."""
        ask = asked.ask
        places = asked.rows.searchsorted(rows_of(reply.sessions))
        if reply.round != ask.round or places[-1] >= len(asked.rows):
            return False
        if self._language and not reply.spelling:
            return False
        counts = ask.counts[places]
        fits = reply.counts <= counts if ask.cutoff else reply.counts == counts
        if not (fits & (ask.sessions[places] == reply.sessions)).all():
            return False
        proposes = self._proposes[asked.rows[places]]
        return reply.shape[1] <= counts.max() and (
            _could_draw(reply, proposes) if proposes.any() else reply.proposals is None
        )

    def _ask(
        self,
        rows: Ints,
        assumed: Ints,
        counts: Ints,
        graded: bool = False,
        cutoff: Cutoff | None = None,
        looks_ahead: bool = False,
    ) -> Ask:
        self._round += 1
        bases = self._confirmed[rows]
        committed = self._length[rows] - bases
        tokens = self._slots.read(rows, bases, committed + assumed)
        columns = self._session[rows], bases, committed, assumed, counts
        spelling = self._language.spell(tokens) if self._language else None
        ask = Ask(self._round, *columns, tokens, graded, cutoff, looks_ahead, spelling)
        self._send(ask)
        return ask

    def _ask_after(self, rows: Ints, now: float) -> None:
        if len(rows):
            self._ask(rows, np.zeros_like(rows), np.zeros_like(rows))
            self._expect_word(now)

    def _expect_word(self, now: float) -> None:
        self._silent_since = min(self._silent_since, now)
        self._retry_at = min(self._retry_at, now + RETRY_S)

    def _close(self, rows: Ints) -> None:
        if len(rows):
            self._send(Close(self._session[rows]))
            self._session[rows] = self._owner[rows] = -1

    def _count_miss(self, how: str) -> None:
        self.breaker.count_miss(how)
        if self.breaker.state is BreakerState.OPEN:
            logger.warning(
                "Breaker open: %s is left alone for %d rounds, as %s",
                self.lease.drafter,
                self._settings.breaker_rounds,
                self.breaker.cause,
            )
            self.close_all()

    def _reach(self, room: Ints | int) -> Ints:
        """How far past the committed tokens a draft and its look-ahead can go."""
        return np.minimum(2 * self._settings.gamma, room)


def _could_draw(reply: Reply, proposes: Mask) -> bool:
    """Whether each draft token of those rows comes with a distribution that gives it a chance."""
    if (proposals := reply.proposals) is None:
        return False
    is_drafted = proposes[:, None] & (COLUMNS[: reply.shape[1]] < reply.counts[:, None])
    tokens, chances = proposals.tokens[is_drafted], proposals.chances[is_drafted]
    own = (chances * (tokens == reply.tokens.reshape(reply.shape)[is_drafted, None])).sum(axis=1)
    return bool((own > 0).all() and (abs(chances.sum(axis=1) - 1) < 1e-6).all())
