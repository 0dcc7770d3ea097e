"""A target's round. With no drafter, it is plain continuous batching."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import BatchState, Draft, Exchange, Round, RoundPlan
from spectre_ray.controller.selection import select, sure_copies
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.slots import Ints, Mask
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.ledger import Ledger
from spectre_ray.speculation.remote import RemoteDrafter
from spectre_ray.speculation.settings import Borrowing

_FEW_ROWS = 8


class Target:
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        on_cpu = not engine.runner.is_async
        self.controller = Controller(settings.policy, settings.gamma, engine.limits, on_cpu)
        self.ledger = Ledger(self.controller)
        self.drafters: dict[str, RemoteDrafter] = {}  # by lease id
        self._engine, self._port, self._settings, self._clock = engine, port, settings, clock
        self._copier = Copier(engine.slots)
        self._serial = engine.slots.serial[: engine.slots.requests].copy()  # as last seen
        self._last: Round | None = None  # until it has been learnt from
        self._last_pass_s = 0.0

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
        slots, send = self._engine.slots, self._port.send
        self.drafters = {
            lease.id: self.drafters.get(lease.id)
            or RemoteDrafter(lease, self._settings, slots, partial(send, lease.id))
            for lease in leases
        }
        self.controller.set_leases(leases)
        self.ledger.set_leases(leases)
        self._port.set_leases(leases)

    def round(self, meanwhile: Callable[[], None]) -> None:
        """One pass over the running requests. `meanwhile` is called while the device works."""
        engine, scheduler, clock = self._engine, self._engine.scheduler, self._clock
        controller, budget, started = self.controller, engine.limits.max_batch_tokens, clock()
        pending, room = scheduler.pending, scheduler.room * scheduler.speculates
        could_draft = (pending == 1) & (room > 0)

        # A row has a draft if its last one was accepted whole and the bonus was guessed.
        exchanges = self._collect()
        ready = {key: each.can_draft & could_draft for key, each in self.drafters.items()}
        rolled_back = _without_drafts(ready, exchanges)
        state = BatchState(
            rows=pending.nonzero()[0],
            context=int(scheduler.length.sum()),
            tokens=min(int(pending.sum()), budget),
            draft_budget=scheduler.draft_budget(budget),
            ready={key: int(np.count_nonzero(rows)) for key, rows in ready.items()},
            rolled_back=int(sum(map(np.count_nonzero, rolled_back.values()))),
        )
        choice = controller.plan(state)

        # Sure copies can spare a few rows the wait. Many will wait anyway, which hides the copying.
        copy, copies_first = None, state.rolled_back <= _FEW_ROWS
        if choice.copies and copies_first:
            copy = self._copier.propose(could_draft.nonzero()[0])
        waited = self._ask(choice, rolled_back, room, copy)
        if choice.copies and not copies_first:
            copy = self._copier.propose(could_draft.nonzero()[0])
        if waited:
            exchanges += self._collect()
        drafts = None
        if exchanges or copy:
            drafts = select(controller.estimates, choice, exchanges, copy, scheduler.draft_room())
        plan = scheduler.plan(budget, drafts)

        launched = clock()
        finish = engine.runner.launch(engine.slots, plan)
        ahead = self._look_ahead(choice, ready, room, plan)
        self.learn()
        self._tend_sessions(state, room, in_prefill=pending > 1)
        is_disturbed = any(each.is_prefilling for each in self.drafters.values())
        meanwhile()
        picks = finish()
        self._last_pass_s = pass_s = clock() - launched

        engine.commit(plan, picks)
        for drafter in self.drafters.values():
            drafter.breaker.count_round()
        self._last = Round(
            state, choice, exchanges, waited, ahead, copy, plan, picks,
            pass_s, clock() - started, bool(could_draft.any()), is_disturbed,
        )  # fmt: skip

    def rest(self) -> None:
        """In place of a round, when no request is running."""
        self._receive()
        self.learn()
        for drafter in self.drafters.values():
            drafter.close_all()

    def learn(self) -> None:
        """From the last round, unless it has. A pass hides this, where the host is free in one."""
        round_, self._last = self._last, None
        if round_:
            self.ledger.record(round_)
            self.controller.learn(round_)
        serial, scheduler = self._engine.slots.serial[: len(self._serial)], self._engine.scheduler
        if len(changed := (serial != self._serial).nonzero()[0]):
            self._serial[:] = serial
            self.controller.estimates.forget(changed)
        if self.controller.policy is Policy.AUTO:
            self._copier.index(scheduler.speculates.nonzero()[0])

    def _ask(
        self, choice: RoundPlan, rows: dict[str, Mask], room: Ints, copy: Draft | None
    ) -> bool:
        """Asks for the drafts that the round will wait for, and says whether there are any."""
        asked = 0
        for lease_id, drafting in choice.drafting.items():
            if not drafting.wait:
                continue
            if copy:
                rows[lease_id][sure_copies(self.controller.estimates, copy)] = False
            bare = rows[lease_id].nonzero()[0][: 1 if drafting.is_probe else None]
            counts, graded = np.minimum(room[bare], drafting.wait), choice.prices is not None
            asked += self.drafters[lease_id].ask(
                bare, counts, None, graded, drafting.cutoff, self._pass_s, self._clock()
            )
        return asked > 0

    def _look_ahead(
        self, choice: RoundPlan, ready: dict[str, Mask], room: Ints, plan: Plan
    ) -> dict[str, int]:
        """Asks for drafts to be made during the pass. Returns each drafter's number of rows."""
        asked = {}
        for lease_id, drafting in choice.drafting.items():
            if drafting.ahead:
                drafter = self.drafters[lease_id]
                places = (ready[lease_id] & drafter.has_session)[plan.slots].nonzero()[0]
                rows, assumed = plan.slots[places], plan.draft_counts[places]
                counts, graded = np.minimum(room[rows] - assumed, drafting.ahead), choice.prices
                if count := drafter.ask(
                    rows, counts, assumed, graded is not None, None, self._pass_s, self._clock()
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
            for lease_id, message in self._port.receive(timeout_s):
                self.drafters[lease_id].receive(message, self._clock())

    def _tend_sessions(self, state: BatchState, room: Ints, in_prefill: Mask) -> None:
        """Keeps a session for each running request that is worth one, and for no other."""
        if not self.drafters or self.controller.policy is Policy.OFF:
            return
        now, running, homeless = self._clock(), self._engine.scheduler.running, room > 0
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
            cached = np.array([running[row].usage.cached_tokens for row in unread.tolist()])
            prefills = drafter.prefills(unread, room[unread], cached)
            chosen, compress = self.controller.prefill(lease_id, state, prefills)
            drafter.catch_up(unread[chosen & ~homeless[unread]], now)
            for index in (chosen & homeless[unread]).nonzero()[0].tolist():
                offers.setdefault(int(unread[index]), []).append((drafter, bool(compress[index])))

        int8 = self.controller.policy is Policy.AUTO
        for row, able in offers.items():
            drafter, shorten = min(able, key=lambda each: np.count_nonzero(each[0].has_session))
            drafter.open(row, int(room[row]), running[row].request.cache_salt, shorten, int8, now)

    @property
    def _pass_s(self) -> float:
        return self.controller.estimates.pass_s.value or self._last_pass_s


def _without_drafts(ready: dict[str, Mask], exchanges: list[Exchange]) -> dict[str, Mask]:
    bare = {lease_id: rows.copy() for lease_id, rows in ready.items()}
    for exchange in exchanges:
        if exchange.draft:
            bare[exchange.lease_id][exchange.draft.rows] = False
    return bare
