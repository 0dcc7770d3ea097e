"""The drafter's end of the protocol: a session for each remote request. No socket, no clock."""

from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from spectre_ray.channel.messages import Ask, Close, Lost, Message, Open, Pending, Reply
from spectre_ray.engine.blocks import BlockPool, blocks_for
from spectre_ray.engine.plan import Draft, Outcome, Pick, Proposal, Row
from spectre_ray.engine.sequence import Sequence

MAX_SESSIONS = 256
_TIMED_TOKENS = 8  # a smaller step is bound by reading the weights


class Session(Sequence):
    """Its tokens are the committed ones, then the assumed ones, then its own drafts."""

    def __init__(self, lease_id: str, message: Open, now: float) -> None:
        salt = (b"int8" if message.int8 else b"lent") + message.cache_salt
        super().__init__(f"{lease_id}/{message.session}", list(message.tokens), salt)
        self.lease_id = lease_id
        self.number = message.session
        self.sampling = message.sampling
        self.int8 = message.int8
        self.propose = message.propose and not message.sampling.greedy  # it has no distribution
        self.skipped = message.position - len(message.tokens)  # by context compression
        self.settled = len(message.tokens)
        self.round = 0
        self.ask: Ask | None = None  # until it is answered
        self.heard_at = now
        self.busy_s = 0.0
        self.prefill_token_s = 0.0
        self.proposals: list[Proposal] = []
        self.confidences: list[float] = []

    @property
    def is_drafting(self) -> bool:
        return self.ask is not None and self.ask.count > 0

    def next_row(self, budget: int) -> Row:
        history = list(self.tokens) if self.sampling.penalises else []
        position = len(self.tokens) + self.skipped
        rate = bool(self.ask and self.ask.cutoff)
        pick = Pick(
            self.sampling, position, propose=self.propose, with_confidence=rate, history=history
        )
        row = self.row(min(self.pending, budget), pick if self.is_drafting else None)
        return replace(row, int8=self.int8)

    def follow(self, ask: Ask, now: float) -> None:
        """Takes on the ask's tokens, keeping the KV up to the first divergence."""
        start = self.settled  # it may know more than the target has heard it confirm
        fresh = (ask.committed + ask.assumed)[start + self.skipped - ask.base :]
        agreed = start
        for old, new in zip(self.tokens[start:], fresh, strict=False):
            if old != new:
                break
            agreed += 1
        self.tokens[start:] = fresh
        self.computed = min(self.computed, agreed, len(self.tokens) - 1)
        self.settled = ask.settled - self.skipped
        self.round, self.ask, self.heard_at = ask.round, ask, now
        self.busy_s, self.proposals, self.confidences = 0.0, [], []


class Lender:
    def __init__(self, pool: BlockPool, window: int, send: Callable[[str, Message], None]) -> None:
        self.sessions: dict[str, Session] = {}
        self._pool = pool
        self._window = window
        self._send = send

    def receive(self, lease_id: str, message: Message, now: float) -> None:
        session = self.sessions.get(f"{lease_id}/{message.session}")
        match message:
            case Open() if session is None:
                self._open(Session(lease_id, message, now))
            case Ask() if session is None:
                self._send(lease_id, Lost(message.session))
            case Ask() if session and message.round >= session.round:
                self._ask(session, message, now)
            case Close() if session:
                self._drop(session)

    def commit(
        self, row: Row, outcome: Outcome, step_s: float, step_tokens: int, now: float
    ) -> None:
        session = self.sessions[row.sequence]
        session.computed += len(row.tokens)
        session.tokens += outcome.tokens
        session.busy_s += step_s
        if step_tokens >= _TIMED_TOKENS and not session.is_drafting:
            session.prefill_token_s = step_s / step_tokens
        if outcome.proposal:
            session.proposals.append(outcome.proposal)
        if outcome.confidence is not None:
            session.confidences.append(outcome.confidence)
        self._pool.publish(session, session.settled - 1)  # the last may have to run again
        self._answer_if_done(session, now)

    def keep_only(self, lease_ids: Collection[str], heard_since: float) -> None:
        for session in list(self.sessions.values()):
            if session.lease_id not in lease_ids or session.heard_at < heard_since:
                self._lose(session)

    def evict(self, holding_over: int = 0) -> bool:
        """Frees the quietest session of the target that holds most KV, if that is enough."""
        held = self._blocks_by_lease()
        if not held or max(held.values()) <= holding_over:
            return False
        greediest = max(held, key=held.__getitem__)
        candidates = (s for s in self.sessions.values() if s.lease_id == greediest)
        self._lose(min(candidates, key=lambda session: session.heard_at))
        return True

    def _open(self, session: Session) -> None:
        """A session that is refused is reported when it is asked after, which is at once."""
        if len(self.sessions) >= MAX_SESSIONS or len(session.tokens) > self._window:
            return
        fair = self._blocks_by_lease()[session.lease_id] + blocks_for(len(session.tokens))
        while not self._pool.admit(session):
            if not self.evict(holding_over=fair):
                return
        self.sessions[session.id] = session

    def _ask(self, session: Session, ask: Ask, now: float) -> None:
        length = ask.position + ask.count - session.skipped
        continues = ask.base <= session.settled + session.skipped <= ask.settled
        if continues and length <= self._window and self._pool.reserve(session, length):
            session.follow(ask, now)
            self._answer_if_done(session, now)
            if session.ask and not session.is_drafting:
                self._send(session.lease_id, Pending(session.number))
        else:
            self._lose(session)

    def _answer_if_done(self, session: Session, now: float) -> None:
        if (ask := session.ask) is None:
            return
        drafted = session.tokens[ask.position - session.skipped :]
        is_whole = len(drafted) == ask.count or (
            ask.cutoff and ask.cutoff.ends(session.confidences)
        )
        if is_whole and session.pending <= 1:
            draft = Draft(drafted, session.proposals, session.confidences)
            times = session.busy_s, now - session.heard_at, session.prefill_token_s
            reply = Reply(ask.session, ask.round, ask.position, draft, *times)
            self._send(session.lease_id, reply)
            session.ask, session.prefill_token_s = None, 0.0

    def _blocks_by_lease(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for session in self.sessions.values():
            held[session.lease_id] += len(session.blocks)
        return held

    def _lose(self, session: Session) -> None:
        self._drop(session)
        self._send(session.lease_id, Lost(session.number))

    def _drop(self, session: Session) -> None:
        self._pool.release(self.sessions.pop(session.id))
