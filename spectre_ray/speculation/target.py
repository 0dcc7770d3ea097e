"""A target's round. With no drafter, it is plain continuous batching."""

from collections.abc import Callable

from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller, Policy
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.auto import AutoTactics
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.ledger import Ledger
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.stopwatch import Stopwatch
from spectre_ray.speculation.tactics import PaperTactics, Tactics


class Target:
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        self.controller = Controller(settings.policy, settings.gamma)
        self.remote = RemoteDrafts(port, self.controller, settings, clock)
        self.ledger = Ledger(engine, self.remote, self.controller)
        self._paper: Tactics = PaperTactics(self.remote, self.controller, engine.limits.free_tokens)
        self._auto: Tactics = AutoTactics(engine, self.remote, self.controller)
        self._engine = engine
        self._clock = clock

    def set_policy(self, policy: Policy) -> None:
        """Sessions are opened anew, on the new policy's terms."""
        if policy is not self.controller.policy:
            self.controller.adopt(policy)
            self.remote.close_sessions()

    def round(self) -> list[Output]:
        engine, scheduler, remote = self._engine, self._engine.scheduler, self.remote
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

        timing = watch.timing
        tactics.learn(plan, outcomes, timing)
        remote.end_round(timing.pass_s)
        self.ledger.record(plan, outcomes, timing, tactics.pass_cost, rows, len(rolled_back))
        return engine.commit(plan, outcomes)
