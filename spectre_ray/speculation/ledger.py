"""Keeps a target's books: after each round, its estimates, its totals and each drafter's tally."""

from spectre_ray.controller.controller import Controller, Mode
from spectre_ray.controller.cost import CostCurve
from spectre_ray.controller.payoff import Payoff
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Outcome, Plan, Row
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.stopwatch import Timing


class Ledger:
    def __init__(self, engine: Engine, remote: RemoteDrafts, controller: Controller) -> None:
        self.payoff = Payoff()
        self.busy_s = 0.0
        self._engine = engine
        self._remote = remote
        self._controller = controller

    def record(
        self,
        plan: Plan,
        outcomes: list[Outcome],
        timing: Timing,
        pass_cost: CostCurve,
        ready: list[Generation],
        rollbacks: int,
    ) -> None:
        """Before the round is committed. `ready` are the rows that had a drafter to ask."""
        scheduler, remote, totals = self._engine.scheduler, self._remote, self._remote.totals
        self.busy_s += sum(timing)
        for row, outcome in zip(plan, outcomes, strict=True):
            if row.draft:
                self._record_draft(row, outcome)

        could_draft = any(row.request.speculation for row in scheduler.decoding)
        for borrower in remote.borrowers.values():
            mode = self._controller.mode if ready and borrower.sessions else Mode.OFF
            borrower.tally.rounds[mode] += could_draft

        is_pure_decoding = not scheduler.prefilling  # a prefill chunk is no part of T_T
        if ready and is_pure_decoding:
            self._controller.pass_s.add(timing.pass_s)
            totals.rounds += 1
            totals.pass_s += timing.pass_s
            totals.rows += len(ready)
            totals.rollbacks += rollbacks
        if could_draft and is_pure_decoding:
            context = sum(row.start + 1 for row in plan)
            committed = sum(len(outcome.tokens) for outcome in outcomes)
            self.payoff.observe_decoding(pass_cost, len(plan), context, committed, sum(timing))
        else:
            self.payoff.observe_unhelpable(sum(timing))

    def _record_draft(self, row: Row, outcome: Outcome) -> None:
        """It judges the drafter, so unlike a response's counts it goes on past an answer's end."""
        totals, draft = self._remote.totals, row.draft
        accepted = draft[: len(outcome.tokens) - 1]
        totals.copied += draft.copied
        totals.copied_accepted += accepted.copied
        if not draft.drafted:
            return
        totals.drafted_rows += 1
        totals.accepted += accepted.drafted
        self._controller.draft_length.add(draft.drafted)
        self._controller.accepted_length.add(1 + accepted.drafted)
        if source := self._remote.borrower_of(self._engine.generations[row.sequence]):
            source.accepted_length.add(1 + accepted.drafted)
            source.tally.drafted += draft.drafted
            source.tally.accepted += accepted.drafted
