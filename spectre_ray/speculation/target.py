"""A target's round. With no drafter, it is plain continuous batching."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.controller.acceptance import CopiedFrom
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import BatchState, Copy, Exchange, Round, RoundPlan
from spectre_ray.controller.selection import Copies, appraise, select
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.slots import Ints, Mask
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.ledger import Ledger
from spectre_ray.speculation.remote import RemoteDrafter
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.translation import Language

_SPARABLE_ROWS = 8
_DRY_ROUNDS = 16  # with no copy worth verifying, after which a pass does not wait for the lookup
_LISTENING_SHARE = 0.97  # of a pass, in which the host may wait for a look-ahead


class Target:
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        on_cpu = not engine.runner.is_async
        self.controller = Controller(settings.policy, settings.gamma, engine.limits, on_cpu)
        self.ledger = Ledger(self.controller, engine.slots.requests)
        self.drafters: dict[str, RemoteDrafter] = {}  # by lease id
        self._engine, self._port, self._settings, self._clock = engine, port, settings, clock
        self._copier = Copier(engine)
        self._serial = engine.slots.serial[: engine.slots.requests].copy()  # as last seen
        self._last: Round | None = None  # until it has been learnt from
        self._last_pass_s = 0.0
        self._idle_since: float | None = None
        self._ended_at: float | None = None  # of the last round, unless it has been idle since
        self._dry_rounds = 0
        self._numbers = itertools.count(1)  # of sessions: a lease may be lost and regained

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
        # Copies that have not been paying are looked up during the pass, only to learn from.
        copies_late = engine.runner.is_async and self._dry_rounds >= _DRY_ROUNDS
        copy: Copy = {}
        if copies_late:
            waited, copies = self._ask(choice, rolled_back, room, None), None
        elif state.rolled_back <= _SPARABLE_ROWS:
            copy, copies = self._copy(choice, could_draft)
            waited = self._ask(choice, rolled_back, room, copies)
        else:
            waited = self._ask(choice, rolled_back, room, None)
            copy, copies = self._copy(choice, could_draft)
        drafts = None
        if waited or exchanges or copies:
            draft_room = scheduler.draft_room()
            exchanges += self._collect() if waited else []
            drafts = select(controller.estimates, choice, exchanges, copies, draft_room)
        plan = scheduler.plan(budget, drafts)
        if predicted := copy.get(CopiedFrom.PREDICTION):
            plan = plan._replace(is_predicted=np.isin(plan.slots, predicted.rows))

        launched = clock()
        finish = engine.runner.launch(engine.slots, plan)
        expected_s = controller.estimates.pass_cost.seconds(plan.shape)
        ahead = self._look_ahead(choice, ready, room, plan, expected_s)
        self.learn()
        if copies_late:
            copy, _ = self._copy(choice, could_draft)
        self._tend_sessions(state, room, in_prefill=pending > 1)
        is_disturbed = any(each.is_prefilling for each in self.drafters.values())
        meanwhile()
        if ahead and engine.runner.is_async:
            self._listen(until=launched + _LISTENING_SHARE * expected_s)
        picks = finish()
        self._last_pass_s = pass_s = clock() - launched

        engine.commit(plan, picks)
        self._idle_since, tripped = None, []
        for lease_id, drafter in self.drafters.items():
            if drafter.breaker.state is BreakerState.OPEN:
                tripped.append(lease_id)
                drafter.breaker.count_round()
        self._last = Round(
            state,
            choice,
            exchanges,
            copy,
            plan,
            picks,
            waited=waited,
            ahead=ahead,
            pass_s=pass_s,
            round_s=clock() - started,
            could_draft=bool(could_draft.any()),
            is_disturbed=is_disturbed,
            tripped=tripped,
            gap_s=started - (self._ended_at or started),
        )
        self._ended_at = started + self._last.round_s

    def rest(self) -> None:
        """In place of a round, when no request is running."""
        self._receive()
        self.learn()
        self.ledger.baseline.reset()
        now, self._ended_at = self._clock(), None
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
        serial, scheduler = self._engine.slots.serial[: len(self._serial)], self._engine.scheduler
        if len(changed := (serial != self._serial).nonzero()[0]):
            self._serial[:] = serial
            self.controller.estimates.forget(changed)
            self._copier.forget(changed)
        if self.controller.policy is Policy.AUTO:
            self._copier.index(scheduler.speculates.nonzero()[0])

    def _connect(self, lease: Lease) -> RemoteDrafter:
        engine, send = self._engine, partial(self._port.send, lease.id)
        language = Language.of(engine) if lease.through_text else None
        return RemoteDrafter(lease, self._settings, engine.slots, send, self._numbers, language)

    def _copy(self, choice: RoundPlan, could_draft: Mask) -> tuple[Copy, Copies | None]:
        """All that could be copied, to learn from, and the same if it is worth verifying."""
        rows = could_draft.nonzero()[0]
        copy = self._copier.propose(rows) if choice.copies else {}
        copies = appraise(self.controller.estimates, choice, copy, len(rows))
        self._dry_rounds = 0 if copies else self._dry_rounds + 1
        return copy, copies

    def _ask(
        self, choice: RoundPlan, rows: dict[str, Mask], room: Ints, copies: Copies | None
    ) -> bool:
        """Asks for the drafts that the round will wait for, and says whether there are any."""
        asked = 0
        for lease_id, drafting in choice.drafting.items():
            if not drafting.wait:
                continue
            bare = rows[lease_id].nonzero()[0]
            if copies:
                bare = np.setdiff1d(bare, copies.sure_rows, assume_unique=True)
            bare = bare[: 1 if drafting.is_probe else None]
            counts = np.minimum(room[bare], drafting.wait)
            asked += self.drafters[lease_id].ask(
                bare, counts, None, choice.is_graded, drafting.cutoff, self._pass_s, self._clock()
            )
        return asked > 0

    def _look_ahead(
        self, choice: RoundPlan, ready: dict[str, Mask], room: Ints, plan: Plan, pass_s: float
    ) -> dict[str, int]:
        """Asks for drafts to be made during the pass. Returns each drafter's number of rows."""
        asked = {}
        for lease_id, drafting in choice.drafting.items():
            if drafting.ahead:
                drafter = self.drafters[lease_id]
                places = (ready[lease_id] & drafter.has_session)[plan.slots].nonzero()[0]
                rows, assumed = plan.slots[places], plan.draft_counts[places]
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

    def _listen(self, until: float) -> None:
        """Reads the look-aheads that come during a pass. A socket waits whole milliseconds."""
        while ends := [end for each in self.drafters.values() if (end := each.awaited_until)]:
            if (whole_ms := int(1000 * (min(until, max(ends)) - self._clock()))) <= 0:
                break
            self._receive(whole_ms / 1000)

    def _receive(self, timeout_s: float = 0) -> None:
        if self.drafters:
            since = self._clock()
            for lease_id, message in self._port.receive(timeout_s):
                self.drafters[lease_id].receive(message, self._clock(), since)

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
