"""A lent replica's step: its own decodes, joined by whichever other work is due."""

from collections import Counter
from collections.abc import Callable, Sequence

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.request import Output
from spectre_ray.speculation.fairness import StepBudget, Valve, Work
from spectre_ray.speculation.lender import Lender, Session
from spectre_ray.speculation.settings import Lending


class Drafter:
    def __init__(
        self, engine: Engine, port: Port, settings: Lending, clock: Callable[[], float]
    ) -> None:
        self.leases: dict[str, Lease] = {}
        self.lender = Lender(engine.pool, engine.limits.max_model_len, port.send)
        self.lent_s = 0.0  # in steps that had work for a target
        self.own_s = 0.0  # in the others
        self._engine = engine
        self._port = port
        self._settings = settings
        self._clock = clock
        self._valve = Valve(settings.fairness_steps)
        self._budget = StepBudget(settings.max_step_s, engine.limits.free_tokens)
        self._steps = 0
        self._served_at: Counter[str] = Counter()  # the last step of each lease, for taking turns
        engine.scheduler.reclaim = self.lender.evict

    @property
    def has_work(self) -> bool:
        return any(session.ask for session in self.lender.sessions.values())

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self.leases = {lease.id: lease for lease in leases}
        self._served_at = Counter({key: self._served_at[key] for key in self.leases})
        self._drop_stale_sessions()  # first, while their targets can still be told
        self._port.set_leases(leases)

    def listen(self) -> None:
        """Between steps, so a newer ask stops a draft that a commit has made useless."""
        for lease_id, message in self._port.receive():
            self.lender.receive(lease_id, message, self._clock())
        self._drop_stale_sessions()

    def step(self) -> list[Output]:
        engine = self._engine
        engine.scheduler.admit()
        own, lent = self._plan()
        if not own and not lent:
            return []

        started = self._clock()
        outcomes = engine.step(own + lent)
        now = self._clock()
        tokens = sum(len(row.tokens) for row in own + lent)
        self._budget.observe(tokens, now - started)
        self.lent_s += (now - started) * bool(lent)
        self.own_s += (now - started) * (not lent)
        for row, outcome in zip(lent, outcomes[len(own) :], strict=True):
            self.lender.commit(row, outcome, now - started, tokens, now)
        return engine.commit(own, outcomes[: len(own)])

    def _plan(self) -> tuple[Plan, Plan]:
        """Returns the own rows and the lent ones."""
        scheduler, sessions = self._engine.scheduler, self.lender.sessions.values()
        drafting = [session for session in sessions if session.is_drafting]
        opening = [session for session in sessions if session.ask and not session.is_drafting]
        queues = {
            Work.DRAFT: drafting,
            Work.SESSION_PREFILL: opening,
            Work.OWN_PREFILL: scheduler.prefilling,
        }
        work = self._valve.choose([work for work, queue in queues.items() if queue])

        # A step is never cut short. So keep it brief if own users decode, and keep prefill
        # brief if an ask may arrive behind it.
        decodes = len(scheduler.decoding)
        spare = max(1, self._engine.limits.max_batch_tokens - decodes)
        if decodes or (work is not Work.DRAFT and len(sessions) > len(opening)):
            spare = min(spare, self._budget.spare_tokens(decodes))

        if work is Work.OWN_PREFILL:
            return scheduler.plan(decodes + spare, {}), []
        lent = self._share(drafting if work is Work.DRAFT else opening, spare)
        return scheduler.plan(decodes, {}), lent

    def _share(self, sessions: list[Session], budget: int) -> Plan:
        """Targets take turns, a session each, starting with the one that has waited longest."""
        turns: Counter[str] = Counter()
        order = {}
        for session in sorted(sessions, key=lambda session: session.heard_at):
            order[session] = turns[session.lease_id], self._served_at[session.lease_id]
            turns[session.lease_id] += 1

        rows: Plan = []
        for session in sorted(order, key=order.__getitem__):
            if budget > 0:
                rows.append(session.next_row(budget))
                budget -= len(rows[-1].tokens)
                self._steps += 1
                self._served_at[session.lease_id] = self._steps
        return rows

    def _drop_stale_sessions(self) -> None:
        self.lender.keep_only(self.leases, self._clock() - self._settings.session_idle_s)
