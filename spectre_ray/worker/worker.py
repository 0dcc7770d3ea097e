"""One engine in both roles: its leases decide whether a turn is a round or a drafter's step."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from spectre_ray.channel.lease import Address
from spectre_ray.channel.port import Port
from spectre_ray.controller.policy import Mode
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.drafter import Drafter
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
            has_run = self.drafter.step(meanwhile)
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
            waiting=len(engine.scheduler.waiting),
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
            off_reason=ledger.off_reason if ledger.mode is Mode.OFF else None,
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
        )

    def _borrowed(self, drafter: RemoteDrafter) -> Borrowed:
        lease, breaker = drafter.lease, drafter.breaker
        known, tally = (
            self.target.controller.estimates.drafters[lease.id],
            self.target.ledger.tallies,
        )
        return Borrowed(
            lease=lease,
            sessions=int(np.count_nonzero(drafter.has_session)),
            breaker=breaker.state,
            tally=replace(
                tally[lease.id],
                missed_deadlines=breaker.missed_deadlines,
                breaker_trips=breaker.trips,
            ),
            drafted_rows=known.accepted_length.samples,
            accepted_length=known.accepted_length.value,
            draft_step_s=known.step_s.value,
            judged_tokens=known.acceptance.rate.samples,
            acceptance=known.acceptance.rate.value,
        )

    def _deliver(self) -> None:
        if self.engine.generations and (outputs := self.engine.collect(self._clock())):
            self._emit(outputs)
