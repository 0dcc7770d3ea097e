"""The target's end of the protocol, for one lease. It has no socket and no clock."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Ask, Close, Cutoff, Lost, Message, Open, Reply
from spectre_ray.controller.acceptance import DRAFTED_CHANCES, Acceptance
from spectre_ray.controller.breaker import Breaker, BreakerState
from spectre_ray.controller.deadline import patience_s
from spectre_ray.controller.estimate import Estimate
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import NO_DRAFT, Draft, Proposal
from spectre_ray.speculation.compression import compress, compressed_length
from spectre_ray.speculation.settings import Borrowing, Compression, Verification
from spectre_ray.speculation.status import Tally

logger = logging.getLogger(__name__)

RETRY_S = 1.0
"""Between asking after a session that is in prefill, and before reopening a lost one."""

UNREACHABLE_S = 5.0
"""A drafter that says nothing at all about its new sessions for this long has missed a deadline."""


class Terms(NamedTuple):
    """Of a new session."""

    compress: bool  # if the settings leave that open
    int8: bool = False


class Order(NamedTuple):
    length: int  # at most
    cutoff: Cutoff | None = None
    backlog: int = 0  # tokens that the drafter must run first, which the deadline allows for


class Guess(NamedTuple):
    """A look-ahead's guess at the bonus."""

    confidence: float
    was_right: bool
    steps: int  # of the whole look-ahead
    latency_s: float


_PREFILL_ONLY = Order(0)


@dataclass(eq=False)
class _Session:
    id: int
    generation: Generation
    propose: bool
    confirmed: int  # committed tokens that the drafter is known to have
    end: int  # the position at which the drafter's window is full
    seen: int = 0  # about how many tokens the drafter has run
    guess: Guess | None = None  # of the look-ahead that was last taken
    ready: bool = False
    round: int = 0
    ask: Ask | None = None  # the latest, until its draft is taken or its deadline passes
    reply: Reply | None = None
    asked_at: float = 0.0
    deadline: float = 0.0

    def still_wanted(self) -> bool:
        """Whether everything that the ask assumed has been committed since."""
        ask = self.ask
        return ask is not None and self.generation.tokens[ask.settled : ask.position] == ask.assumed


class Borrower:
    def __init__(self, lease: Lease, settings: Borrowing, send: Callable[[Message], None]) -> None:
        self.lease = lease
        self.breaker = Breaker(settings.breaker_misses, settings.breaker_rounds)
        self.sessions: dict[str, _Session] = {}  # by request id
        self.draft_step_s = Estimate(memory=64)
        self.accepted_length = Estimate(memory=256)
        self.acceptance = Acceptance(DRAFTED_CHANCES)
        self.prefill_token_s = Estimate(memory=8)
        self.tally = Tally()
        self._token_latency_s = Estimate(memory=8)
        self._settings = settings
        self._send = send
        self._opened = 0
        self._full_until = -math.inf
        self._silent_since = math.inf

    @property
    def is_prefilling(self) -> bool:
        return not all(session.ready for session in self.sessions.values())

    def has_room(self, now: float) -> bool:
        return self.breaker.state is not BreakerState.OPEN and now >= self._full_until

    def fits(self, generation: Generation) -> bool:
        """Whether its context, compressed if need be, leaves the drafter room for drafts."""
        length, window = len(generation.tokens), self.lease.window
        if self._settings.compression is not Compression.OFF:
            length = compressed_length(length, window)
        return length + self._reach(generation) <= window

    def open(self, generation: Generation, terms: Terms, now: float) -> None:
        """Starts a session for a request that `fits`."""
        tokens, window, mode = generation.tokens, self.lease.window, self._settings.compression
        reach = self._reach(generation)
        if mode is Compression.ON or (
            mode is Compression.AUTO and (terms.compress or len(tokens) + reach > window)
        ):
            context = compress(tokens, window)
        else:
            context = list(tokens)

        request = generation.request
        propose = (
            self._settings.verification is Verification.REJECTION and not request.sampling.greedy
        )
        self._opened += 1
        session = _Session(
            self._opened, generation, propose, len(tokens), end=len(tokens) + window - len(context)
        )
        self.sessions[generation.id] = session
        sampling, salt = generation.sampling, request.cache_salt
        self._send(Open(session.id, context, len(tokens), sampling, propose, salt, terms.int8))
        self.catch_up(generation.id, now)

    def catch_up(self, request_id: str, now: float) -> None:
        """Has the drafter run the committed tokens. The session is not ready until it has."""
        session = self.sessions[request_id]
        session.ready = False
        self._ask(session, [], _PREFILL_ONLY, now)
        self._silent_since = min(self._silent_since, now)

    def backlog(self, request_id: str) -> int:
        """Committed tokens, other than the last, that the drafter has yet to run."""
        session = self.sessions[request_id]
        return max(0, len(session.generation.tokens) - 1 - session.seen)

    def close(self, request_id: str) -> None:
        self._send(Close(self.sessions.pop(request_id).id))

    def close_all(self) -> None:
        for request_id in list(self.sessions):
            self.close(request_id)

    def tend(self, now: float) -> None:
        """Closes sessions whose window is full, and keeps in touch with those in prefill."""
        for request_id, session in list(self.sessions.items()):
            generation = session.generation
            in_prefill = not session.ready or generation.pending > 1
            if len(generation.tokens) + self._reach(generation) > session.end:
                self.close(request_id)
            elif in_prefill and session.ask and now >= session.asked_at + RETRY_S:
                # The same ask again, so that an answer already on its way still counts.
                session.asked_at = now
                self._send(session.ask)
                self._silent_since = min(self._silent_since, now)
        if self.sessions and now >= self._silent_since + UNREACHABLE_S:
            self._silent_since = math.inf
            self._count_miss()

    def ask(
        self, request_id: str, assumed: list[int], order: Order, pass_s: float, now: float
    ) -> None:
        session = self.sessions[request_id]
        generation = session.generation
        room = min(generation.draft_room, session.end - len(generation.tokens)) - len(assumed)
        if (count := min(order.length, room)) > 0:
            self._ask(session, assumed, order._replace(length=count), now)
            session.deadline = now + patience_s(
                count + order.backlog, self._token_latency_s.value, pass_s
            )

    def receive(self, message: Message, now: float) -> Reply | None:
        """Returns the message if it is a sound reply to the very ask that is outstanding."""
        self._silent_since = math.inf
        session = next((s for s in self.sessions.values() if s.id == message.session), None)
        if session is None:
            return None
        if isinstance(message, Lost):
            del self.sessions[session.generation.id]
            self._full_until = now + RETRY_S
            return None
        ask = session.ask
        if not (isinstance(message, Reply) and ask and not session.reply):
            return None
        if not _answers(message, ask, session.propose):
            return None
        session.reply, session.ready, session.confirmed = message, True, ask.settled
        session.seen = ask.position + len(message.draft)
        if steps := len(message.draft):
            if not any(self._awaited()):  # a deadline is met only by the last of its replies
                self.breaker.count_reply()
            self.draft_step_s.add(message.busy_s / steps)
            self._token_latency_s.add(message.latency_s / steps)
        elif message.prefill_token_s:
            self.prefill_token_s.add(message.prefill_token_s)
        return message

    def deadline(self) -> float | None:
        """Until when to wait for drafts that are still of use, if any are outstanding."""
        return max((session.deadline for session in self._awaited()), default=None)

    def expire(self, now: float) -> None:
        """Gives up on outstanding drafts once their deadline has passed: one miss for them all."""
        deadline = self.deadline()
        if deadline is None or now < deadline:
            return
        for session in self._awaited():
            session.ask = None
        self._token_latency_s = Estimate(memory=8)  # it was wrong, so be patient next time
        self._count_miss()

    def take(self, request_id: str) -> Draft:
        """The drafts that continue the committed tokens. None do if the row is rolled back."""
        session = self.sessions[request_id]
        reply, wanted = session.reply, session.still_wanted()
        session.ask = session.reply = session.guess = None
        if reply is None or not wanted:
            return NO_DRAFT
        bonus = session.generation.tokens[reply.position :]  # empty unless this was a look-ahead
        draft = reply.draft
        holds = draft.tokens[: len(bonus)] == bonus
        if bonus and draft.confidences:
            session.guess = Guess(draft.confidences[0], holds, len(draft), reply.latency_s)
        return draft[len(bonus) :] if holds else NO_DRAFT

    def _count_miss(self) -> None:
        self.tally.missed_deadlines += 1
        self.breaker.count_miss()
        if self.breaker.state is BreakerState.OPEN:
            self.tally.breaker_trips += 1
            logger.warning(
                "Breaker open: %s keeps missing deadlines, and is left alone for %d rounds",
                self.lease.drafter,
                self._settings.breaker_rounds,
            )
            self.close_all()

    def _reach(self, generation: Generation) -> int:
        """How far past the committed tokens a draft and its look-ahead can go."""
        return min(2 * self._settings.gamma, generation.draft_room)

    def _awaited(self) -> Iterator[_Session]:
        for session in self.sessions.values():
            if session.ready and session.reply is None and session.still_wanted():
                yield session

    def _ask(self, session: _Session, assumed: list[int], order: Order, now: float) -> None:
        committed = session.generation.tokens[session.confirmed :]
        session.round += 1
        session.ask = Ask(
            session.id,
            session.round,
            session.confirmed,
            committed,
            assumed,
            order.length,
            order.cutoff,
        )
        session.reply, session.asked_at = None, now
        self._send(session.ask)


def _answers(reply: Reply, ask: Ask, propose: bool) -> bool:
    draft = reply.draft
    return (
        (reply.round, reply.position, draft.copied) == (ask.round, ask.position, 0)
        and (0 < len(draft) <= ask.count if ask.cutoff else len(draft) == ask.count)
        and len(draft.proposals) == (len(draft) if propose else 0)
        and (ask.cutoff is None or len(draft.confidences) == len(draft))
        and len(draft.confidences) in (0, len(draft))
        and all(map(_could_draw, draft.proposals, draft.tokens))
    )


def _could_draw(proposal: Proposal, token: int) -> bool:
    q = dict(zip(proposal.tokens, proposal.probabilities, strict=False))
    return (
        len(q) == len(proposal.tokens) == len(proposal.probabilities)
        and math.isclose(sum(q.values()), 1.0, abs_tol=1e-6)
        and q.get(token, 0.0) > 0
    )
