"""A target's round. With no drafter, it is plain continuous batching."""

from collections.abc import Callable

from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller, Mode, Policy
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Outcome, Plan
from spectre_ray.engine.request import Output
from spectre_ray.speculation.auto import AutoTactics
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.tactics import PaperTactics, Stopwatch, Tactics


class Target:
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        self.controller = Controller(settings.policy, settings.gamma)
        self.drafts = RemoteDrafts(port, self.controller, settings, clock)
        self._paper: Tactics = PaperTactics(self.controller)
        self._auto: Tactics = AutoTactics(engine, self.drafts, self.controller)
        self._engine = engine
        self._clock = clock

    def set_policy(self, policy: Policy) -> None:
        """Sessions are opened anew, on the new policy's terms."""
        if policy is not self.controller.policy:
            self.controller.policy, self.controller.mode = policy, Mode.ORDINARY
            self.drafts.close_sessions()

    def round(self) -> list[Output]:
        engine, scheduler, remote = self._engine, self._engine.scheduler, self.drafts
        tactics = self._auto if self.controller.policy is Policy.AUTO else self._paper
        watch = Stopwatch(self._clock)

        scheduler.admit()
        tactics.begin()
        remote.track(scheduler.running, tactics.terms)
        if not scheduler.running:
            return []
        rows = [row for row in scheduler.decoding if remote.is_ready(row)]

        # A row has a draft if its last one was accepted whole and the bonus was guessed.
        drafts = watch.time(remote.collect, rows)
        rolled_back = [row for row in rows if row.id not in drafts]
        repairs = tactics.repairs(rows, rolled_back)
        for row, order in repairs.items():
            remote.ask(row, [], order)
        drafts |= watch.time(remote.collect, list(repairs))

        plan = scheduler.plan(engine.limits.max_batch_tokens, tactics.select(drafts))
        verifying = {row.sequence: row.draft for row in plan}
        for row, order in tactics.look_aheads(rows, verifying).items():
            remote.ask(row, verifying[row.id].tokens, order)
        outcomes = watch.time(engine.step, plan)

        tactics.learn(plan, outcomes, watch.timing)
        self._observe(plan, outcomes, watch.timing.pass_s, rows, len(rolled_back))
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
            accepted = row.draft[: len(outcome.tokens) - 1]
            totals.copied += row.draft.copied
            totals.copied_accepted += accepted.copied
            if row.draft.drafted:
                totals.drafted_rows += 1
                totals.accepted += accepted.drafted
                self.controller.accepted_length.add(1 + accepted.drafted)
                if source := self.drafts.borrower_of(self._engine.generations[row.sequence]):
                    source.accepted_length.add(1 + accepted.drafted)
        if rows and not self._engine.scheduler.prefilling:  # a prefill chunk is no part of T_T
            self.controller.pass_s.add(pass_s)
            totals.rounds += 1
            totals.pass_s += pass_s
            totals.rows += len(rows)
            totals.rollbacks += rollbacks
