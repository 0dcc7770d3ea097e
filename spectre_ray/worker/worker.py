"""One engine in both roles: its leases decide whether a turn is a round or a drafter's step."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from spectre_ray.channel.lease import Address
from spectre_ray.channel.port import Port
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.ledger import model_named_in
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.target import Target
from spectre_ray.worker.commands import Assign, Cancel, Command, Configure, Submit
from spectre_ray.worker.status import Status, target_status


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
        engine, drafter = self.engine, self.drafter
        status = target_status(self.target, address, self._clock())
        return replace(
            status,
            running=len(engine.scheduler.running),
            waiting=engine.waiting,
            kv_blocks_used=engine.pool.used,
            kv_blocks=engine.limits.kv_blocks,
            max_model_len=engine.limits.max_model_len,
            batch_capacity=engine.scheduler.batch_capacity,
            fallbacks=engine.fallbacks,
            own_s=status.own_s + drafter.own_s,
            draft_sessions=len(drafter.sessions),
            lent=list(drafter.leases.values()),
            lent_s=drafter.lent_s,
            lent_s_by_model=dict(self._lent_s),
            own_strain=drafter.allowance.strain if drafter.leases else 0.0,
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

    def _deliver(self) -> None:
        if self.engine.generations and (outputs := self.engine.collect(self._clock())):
            self._emit(outputs)
