"""One engine in both roles: its leases decide whether a turn is a round or a drafter's step."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from spectre_ray.channel.lease import Address
from spectre_ray.channel.port import Port
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.ledger import model_named_in
from spectre_ray.speculation.remote import RemoteDrafter
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.target import Target
from spectre_ray.worker.commands import Assign, Cancel, Command, Configure, Submit
from spectre_ray.worker.status import Borrowed, Status


class Worker:
    def __init__(
        self,
        engine: Engine,
        borrowing: Borrowing,
        lending: Lending,
        target_port: Port,
        drafter_port: Port,
        clock: Callable[[], float],
        emit: Callable[[list[Output]], None],
    ) -> None:
        self.engine = engine
        self.target = Target(engine, target_port, borrowing, clock)
        self.drafter = Drafter(engine, drafter_port, lending, clock, self.target.ledger.effort)
        self._clock, self._emit = clock, emit
        self._lent_s: dict[str, float] = {}  # by the target's model

    @property
    def has_work(self) -> bool:
        return bool(self.engine.generations) or self.drafter.sessions.has_work

    def obey(self, command: Command) -> None:
        match command:
            case Submit(request):
                self.engine.add(request)
            case Cancel(request_id):
                self.engine.remove(request_id)
            case Assign(policy, borrow, lend):
                self.target.set_policy(policy)
                self.target.set_leases(borrow)
                self.drafter.set_leases(lend)
                for lease in lend:
                    self._lent_s.setdefault(model_named_in(lease.target), 0.0)
            case Configure(borrowing, lending):
                self.target.configure(borrowing)
                self.drafter.configure(lending)

    def turn(self) -> None:
        """Where the host is free during a pass, a turn's outputs go out during the next one's."""
        engine, is_async = self.engine, self.engine.runner.is_async
        meanwhile = self._deliver if is_async else lambda: None
        self.drafter.listen()
        if engine.generations:
            engine.admit(may_wait=not self.drafter.sessions.has_work)
        if self.drafter.leases:
            has_run = self._lend(meanwhile)
        elif has_run := bool(engine.scheduler.running):
            self.target.round(meanwhile)
        else:
            self.target.rest()
        if not (has_run and is_async):
            self._deliver()
        if has_run and not (is_async or self.drafter.leases):
            self.target.learn()
        engine.reap()

    def status(self, address: Address) -> Status:
        controller, ledger, engine = self.target.controller, self.target.ledger, self.engine
        known = controller.estimates
        return Status(
            address=address,
            running=len(engine.scheduler.running),
            waiting=engine.waiting,
            kv_blocks_used=engine.pool.used,
            draft_sessions=len(self.drafter.sessions),
            lent_s=self.drafter.lent_s,
            policy=controller.policy,
            mode=ledger.mode,
            pass_s=known.pass_s.value,
            rollback_ratio=known.rollback_ratio.value,
            r_star=controller.r_star,
            totals=ledger.totals,
            borrowed=list(map(self._borrowed, self.target.drafters.values())),
            lent=list(self.drafter.leases.values()),
            draft_length=known.draft_length.value,
            speed_up=ledger.payoff.speed_up.value,
            is_compute_bound=ledger.payoff.is_compute_bound,
            own_s=ledger.busy_s + self.drafter.own_s,
            max_model_len=engine.limits.max_model_len,
            kv_blocks=engine.limits.kv_blocks,
            fallbacks=engine.fallbacks,
            effort=ledger.effort,
            seats=engine.scheduler.seats,
            own_strain=self.drafter.allowance.strain if self.drafter.leases else 0.0,
            idle_s=self._since(ledger.decoded_at),
            accounts={source: replace(each) for source, each in ledger.accounts.items()},
            lent_s_by_model=dict(self._lent_s),
        )

    def _lend(self, meanwhile: Callable[[], None]) -> bool:
        """Runs a drafter's step, and charges its time to the targets by their sessions at work."""
        drafter, before_s, started = self.drafter, self.drafter.lent_s, self._clock()
        sessions, rows = drafter.sessions, dict.fromkeys(drafter.leases, 1)

        def count_rows() -> None:
            meanwhile()
            at_work = sessions.by_lease(np.append(sessions.drafting, sessions.prefilling))
            rows.update({lease_id: len(at_work.get(lease_id, ())) for lease_id in rows})

        has_run = drafter.step(count_rows if len(rows) > 1 else meanwhile)
        if drafter.lent_s > before_s:
            row_s = (self._clock() - started + drafter.heard_s) / max(1, sum(rows.values()))
            for lease_id, count in rows.items():
                self._lent_s[model_named_in(drafter.leases[lease_id].target)] += count * row_s
        return has_run

    def _borrowed(self, drafter: RemoteDrafter) -> Borrowed:
        lease, breaker = drafter.lease, drafter.breaker
        known, ledger = self.target.controller.estimates.drafters[lease.id], self.target.ledger
        use, is_open = ledger.usage[lease.id], breaker.state is BreakerState.OPEN
        return Borrowed(
            lease=lease,
            sessions=int(np.count_nonzero(drafter.has_session)),
            breaker=breaker.state,
            tally=replace(
                ledger.tallies[lease.id],
                missed_deadlines=breaker.missed_deadlines,
                breaker_trips=breaker.trips,
            ),
            drafted_rows=known.accepted_length.samples,
            accepted_length=known.accepted_length.value,
            draft_step_s=known.step_s.value,
            judged_tokens=known.acceptance.rate.samples,
            acceptance=known.acceptance.rate.value,
            breaker_cause=breaker.cause,
            off_reason=f"its breaker is open: {breaker.cause}" if is_open else use.off_reason,
            idle_s=self._since(use.asked_at),
        )

    def _since(self, at: float | None) -> float | None:
        return None if at is None else self._clock() - at

    def _deliver(self) -> None:
        if self.engine.generations and (outputs := self.engine.collect(self._clock())):
            self._emit(outputs)
