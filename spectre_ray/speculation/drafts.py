"""A target's supply of drafts: spreads its requests over its drafters, and does the waiting."""

from collections.abc import Callable, Sequence
from functools import partial

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller, Policy
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Draft
from spectre_ray.speculation.borrower import Borrower, Order, Terms
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.status import Totals


class RemoteDrafts:
    def __init__(
        self, port: Port, controller: Controller, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        self.borrowers: dict[str, Borrower] = {}  # by lease id
        self.totals = Totals()
        self._last_pass_s = 0.0  # stands in for T_T until that is measured
        self._port = port
        self._controller = controller
        self._settings = settings
        self._clock = clock

    @property
    def is_prefilling(self) -> bool:
        return any(borrower.is_prefilling for borrower in self.borrowers.values())

    def set_leases(self, leases: Sequence[Lease]) -> None:
        """Requests that lose their drafter get a session with another in the next round."""
        self.borrowers = {
            lease.id: self.borrowers.get(lease.id)
            or Borrower(lease, self._settings, partial(self._port.send, lease.id))
            for lease in leases
        }
        self._port.set_leases(leases)

    def track(
        self,
        running: Sequence[Generation],
        terms_for: Callable[[Generation, Borrower], Terms | None],
    ) -> None:
        """Keeps a session for each running request that can use one, and for no other."""
        if not self.borrowers:
            return
        self._receive()
        now, allowed = self._clock(), self._controller.policy is not Policy.OFF
        wanted = {
            generation.id: generation
            for generation in running
            if allowed and generation.request.speculation and generation.draft_room > 0
        }
        for borrower in self.borrowers.values():
            for request_id in borrower.sessions.keys() - wanted.keys():
                borrower.close(request_id)
            borrower.tend(now)
        if available := [
            borrower for borrower in self.borrowers.values() if borrower.has_room(now)
        ]:
            for generation in wanted.values():
                if self.borrower_of(generation):
                    continue
                for borrower in sorted(available, key=lambda borrower: len(borrower.sessions)):
                    if borrower.fits(generation) and (terms := terms_for(generation, borrower)):
                        borrower.open(generation, terms, now)
                        break

    def end_round(self, pass_s: float) -> None:
        self._last_pass_s = pass_s
        for borrower in self.borrowers.values():
            borrower.breaker.count_round()

    def close_sessions(self) -> None:
        for borrower in self.borrowers.values():
            borrower.close_all()

    def borrower_of(self, generation: Generation) -> Borrower | None:
        return next((b for b in self.borrowers.values() if generation.id in b.sessions), None)

    def is_ready(self, generation: Generation) -> bool:
        borrower = self.borrower_of(generation)
        return borrower is not None and borrower.sessions[generation.id].ready

    def ask(self, generation: Generation, assumed: list[int], order: Order) -> None:
        """Asks for drafts after `assumed`, superseding the request's last ask."""
        if borrower := self.borrower_of(generation):
            pass_s = self._controller.pass_s.value or self._last_pass_s
            borrower.ask(generation.id, assumed, order, pass_s, self._clock())

    def catch_up(self, generation: Generation) -> None:
        if borrower := self.borrower_of(generation):
            borrower.catch_up(generation.id, self._clock())

    def collect(self, rows: Sequence[Generation]) -> dict[str, Draft]:
        """Waits, up to their deadlines, for asks still of use. Returns the drafts by row."""
        while deadlines := [d for b in self.borrowers.values() if (d := b.deadline()) is not None]:
            self._receive(max(0.0, min(deadlines) - self._clock()))
            for borrower in self.borrowers.values():
                borrower.expire(self._clock())
        return {
            row.id: draft
            for row in rows
            if (holder := self.borrower_of(row)) and (draft := holder.take(row.id))
        }

    def _receive(self, timeout_s: float = 0) -> None:
        for lease_id, message in self._port.receive(timeout_s):
            reply = self.borrowers[lease_id].receive(message, self._clock())
            if reply and reply.draft:
                self._controller.draft_step_s.add(reply.busy_s / len(reply.draft))
                self.totals.draft_steps += len(reply.draft)
                self.totals.draft_s += reply.busy_s
