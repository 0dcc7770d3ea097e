"""A target's round. With no drafter, it is plain continuous batching."""

from collections.abc import Callable

from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller, Mode
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Outcome, Plan
from spectre_ray.engine.request import Output
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.settings import Borrowing


class Target:
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        self.controller = Controller(settings.policy, settings.gamma)
        self.drafts = RemoteDrafts(port, self.controller, settings, clock)
        self._engine = engine
        self._clock = clock

    def round(self) -> list[Output]:
        engine, scheduler = self._engine, self._engine.scheduler
        remote, controller = self.drafts, self.controller

        scheduler.admit()
        remote.track(scheduler.running)
        if not scheduler.running:
            return []
        rows = [row for row in scheduler.decoding if remote.is_ready(row)]

        # A row has a draft if its last one was accepted whole and the bonus was guessed.
        drafts = remote.collect(rows)
        rolled_back = [row for row in rows if row.id not in drafts]
        if rows and controller.decide(len(rolled_back) / len(rows)) is Mode.ORDINARY:
            for row in rolled_back:
                remote.ask(row, assumed=[], count=controller.gamma - 1)
            drafts |= remote.collect(rolled_back)

        plan = scheduler.plan(engine.limits.max_batch_tokens, drafts)
        if controller.looks_ahead:
            verifying = {row.sequence: row.draft.tokens for row in plan}
            for row in rows:
                remote.ask(row, assumed=verifying[row.id], count=controller.gamma)

        started = self._clock()
        outcomes = engine.step(plan)
        self._observe(plan, outcomes, self._clock() - started, rows, len(rolled_back))
        return engine.commit(plan, outcomes)

    def _observe(
        self,
        plan: Plan,
        outcomes: list[Outcome],
        pass_s: float,
        rows: list[Generation],
        rollbacks: int,
    ) -> None:
        totals, self.drafts.last_pass_s = self.drafts.totals, pass_s
        for borrower in self.drafts.borrowers.values():
            borrower.breaker.count_round()
        for row, outcome in zip(plan, outcomes, strict=True):
            if row.draft:
                totals.drafted_rows += 1
                totals.accepted += len(outcome.tokens) - 1
                self.controller.accepted_length.add(len(outcome.tokens))
                if source := self.drafts.borrower_of(self._engine.generations[row.sequence]):
                    source.accepted_length.add(len(outcome.tokens))
        if rows and not self._engine.scheduler.prefilling:  # a prefill chunk is no part of T_T
            self.controller.pass_s.add(pass_s)
            totals.rounds += 1
            totals.pass_s += pass_s
            totals.rows += len(rows)
            totals.rollbacks += rollbacks
