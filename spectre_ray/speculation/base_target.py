"""How any target works with its drafters: leases, sessions, asks and waits. It runs no pass."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import BatchState, Exchange, Round, RoundPlan
from spectre_ray.engine.slots import Ints, Mask, Slots
from spectre_ray.speculation.ledger import Ledger
from spectre_ray.speculation.remote import RemoteDrafter
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.translation import Language


class BaseTarget(ABC):
    """Its masks and counts are by request slot. A `room` is the longest draft that each can use."""

    def __init__(
        self,
        slots: Slots,
        controller: Controller,
        port: Port,
        settings: Borrowing,
        clock: Callable[[], float],
    ) -> None:
        self.controller, self.ledger = controller, Ledger(controller, slots.requests)
        self.drafters: dict[str, RemoteDrafter] = {}  # by lease id
        self._slots, self._port, self._settings, self._clock = slots, port, settings, clock
        self._last: Round | None = None  # until it has been learnt from
        self._last_pass_s = 0.0
        self._idle_since: float | None = None
        self._numbers = itertools.count(1)  # of sessions: a lease may be lost and regained

    @abstractmethod
    def _language(self) -> Language | None:
        """For a drafter of another vocabulary."""

    @abstractmethod
    def _cache_salt(self, row: int) -> bytes: ...

    @abstractmethod
    def _cached_tokens(self, row: int) -> int:
        """Of its prompt, in the target's own prefix cache."""

    def configure(self, settings: Borrowing) -> None:
        """All but their policy."""
        self._settings, self.controller.gamma = settings, settings.gamma
        for drafter in self.drafters.values():
            drafter.configure(settings)

    def set_policy(self, policy: Policy) -> None:
        """Sessions are opened anew, on the new policy's terms."""
        if policy is not self.controller.policy:
            self.learn()
            self.controller.policy = policy
            for drafter in self.drafters.values():
                drafter.close_all()

    def set_leases(self, leases: Sequence[Lease]) -> None:
        """Requests that lose their drafter get a session with another in the next round."""
        self.learn()
        for lease_id in self.drafters.keys() - {lease.id for lease in leases}:
            self.drafters[lease_id].close_all()
        self.drafters = {
            lease.id: self.drafters.get(lease.id) or self._connect(lease) for lease in leases
        }
        self.controller.set_leases(leases)
        self.ledger.set_leases(leases)
        self._port.set_leases(leases)

    def rest(self) -> None:
        """In place of a round, when no request is running."""
        self._receive()
        self.learn()
        self.ledger.baseline.reset()
        now = self._clock()
        idle_s, self._idle_since = now - (self._idle_since or now), now
        for drafter in self.drafters.values():
            drafter.close_all()
            drafter.breaker.count_idle(idle_s)

    def learn(self) -> None:
        """From the last round, unless it has. A pass hides this, where the host is free in one."""
        round_, self._last = self._last, None
        if round_:
            self.ledger.record(round_, self._clock())
            self.controller.learn(round_)

    def _connect(self, lease: Lease) -> RemoteDrafter:
        send = partial(self._port.send, lease.id)
        language = self._language() if lease.through_text else None
        return RemoteDrafter(lease, self._settings, self._slots, send, self._numbers, language)

    def _ready(
        self, could_draft: Mask, exchanges: list[Exchange]
    ) -> tuple[dict[str, Mask], dict[str, Mask]]:
        """The rows that each drafter could be asked about, and those of them with no draft yet."""
        ready = {key: each.can_draft & could_draft for key, each in self.drafters.items()}
        rolled_back = {lease_id: rows.copy() for lease_id, rows in ready.items()}
        for exchange in exchanges:
            if exchange.draft:
                rolled_back[exchange.lease_id][exchange.draft.rows] = False
        return ready, rolled_back

    def _ask(
        self, choice: RoundPlan, rows: dict[str, Mask], room: Ints, spared: Ints | None = None
    ) -> bool:
        """Asks for the drafts that the round will wait for, and says whether there are any."""
        asked = 0
        for lease_id, drafting in choice.drafting.items():
            if not drafting.wait:
                continue
            bare = rows[lease_id].nonzero()[0]
            if spared is not None:
                bare = np.setdiff1d(bare, spared, assume_unique=True)
            bare = bare[: 1 if drafting.is_probe else None]
            counts = np.minimum(room[bare], drafting.wait)
            asked += self.drafters[lease_id].ask(
                bare, counts, None, choice.is_graded, drafting.cutoff, self._pass_s, self._clock()
            )
        return asked > 0

    def _look_ahead(
        self,
        choice: RoundPlan,
        ready: dict[str, Mask],
        room: Ints,
        in_pass: Ints,
        draft_counts: Ints,
        pass_s: float,
    ) -> dict[str, int]:
        """Asks for drafts to be made during the pass. Returns each drafter's number of rows."""
        asked = {}
        for lease_id, drafting in choice.drafting.items():
            if drafting.ahead:
                drafter = self.drafters[lease_id]
                places = (ready[lease_id] & drafter.has_session)[in_pass].nonzero()[0]
                rows, assumed = in_pass[places], draft_counts[places]
                counts = np.minimum(room[rows] - assumed, drafting.ahead_in(pass_s))
                if count := drafter.ask(
                    rows, counts, assumed, choice.is_graded, None, self._pass_s, self._clock()
                ):
                    asked[lease_id] = count
        return asked

    def _collect(self) -> list[Exchange]:
        """Waits, up to their deadlines, for the replies that are still of use."""
        drafters, started = self.drafters.values(), self._clock()
        ends, now = [end for each in drafters if (end := each.deadline)], started
        while True:  # at least once, since a reply may have come while this process was stalled
            self._receive(max(0.0, min(ends, default=now) - now))
            now = self._clock()
            if not (ends := [end for each in drafters if (end := each.deadline) and end > now]):
                break
        waited_s = (now - started) / max(1, len(drafters))
        return [exchange for each in drafters if (exchange := each.take(waited_s, now))]

    def _receive(self, timeout_s: float = 0) -> None:
        if self.drafters:
            since = self._clock()
            for lease_id, message in self._port.receive(timeout_s):
                self.drafters[lease_id].receive(message, self._clock(), since)

    def _tend_sessions(self, state: BatchState, room: Ints, in_prefill: Mask, int8: bool) -> None:
        """Keeps a session for each running request that is worth one, and for no other."""
        if not self.drafters or self.controller.policy is Policy.OFF:
            return
        now, homeless = self._clock(), room > 0
        for drafter in self.drafters.values():
            drafter.tend(room, in_prefill, now)
            homeless &= ~drafter.has_session

        offers: dict[int, list[tuple[RemoteDrafter, bool]]] = {}
        for lease_id, drafter in self.drafters.items():
            rows = drafter.is_behind
            if homeless.any():
                rows |= homeless & drafter.could_open(room, now)
            if not len(unread := rows.nonzero()[0]):
                continue
            cached = np.array([self._cached_tokens(row) for row in unread.tolist()])
            prefills = drafter.prefills(unread, room[unread], cached)
            chosen, compress = self.controller.prefill(lease_id, state, prefills)
            drafter.catch_up(unread[chosen & ~homeless[unread]], now)
            for index in (chosen & homeless[unread]).nonzero()[0].tolist():
                offers.setdefault(int(unread[index]), []).append((drafter, bool(compress[index])))

        for row, able in offers.items():
            drafter, shorten = min(able, key=lambda each: np.count_nonzero(each[0].has_session))
            drafter.open(row, int(room[row]), self._cache_salt(row), shorten, int8, now)

    def _count_round(self) -> list[str]:
        """Returns the leases whose breaker was open in it."""
        self._idle_since, tripped = None, []
        for lease_id, drafter in self.drafters.items():
            if drafter.breaker.state is BreakerState.OPEN:
                tripped.append(lease_id)
                drafter.breaker.count_round()
        return tripped

    @property
    def _pass_s(self) -> float:
        return self.controller.estimates.pass_s.value or self._last_pass_s
