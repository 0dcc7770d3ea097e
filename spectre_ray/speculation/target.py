"""A target's round. With no drafter, it is plain continuous batching."""

from collections.abc import Callable

import numpy as np

from spectre_ray.channel.port import Port
from spectre_ray.controller.acceptance import CopiedFrom
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import BatchState, Copy, Round, RoundPlan
from spectre_ray.controller.selection import Copies, appraise, select
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.slots import Mask
from spectre_ray.speculation.base_target import BaseTarget
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.translation import Language

_SPARABLE_ROWS = 8
_DRY_ROUNDS = 16  # with no copy worth verifying, after which a pass does not wait for the lookup
_LISTENING_SHARE = 0.97  # of a pass, in which the host may wait for a look-ahead


class Target(BaseTarget):
    def __init__(
        self, engine: Engine, port: Port, settings: Borrowing, clock: Callable[[], float]
    ) -> None:
        on_cpu = not engine.runner.is_async
        controller = Controller(settings.policy, settings.gamma, engine.limits, on_cpu)
        super().__init__(engine.slots, controller, port, settings, clock)
        self._engine, self._copier = engine, Copier(engine)
        self._serial = engine.slots.serial[: engine.slots.requests].copy()  # as last seen
        self._ended_at: float | None = None  # of the last round, unless it has been idle since
        self._dry_rounds = 0

    def round(self, meanwhile: Callable[[], None]) -> None:
        """One pass over the running requests. `meanwhile` is called while the device works."""
        engine, scheduler, clock = self._engine, self._engine.scheduler, self._clock
        controller, budget, started = self.controller, engine.limits.max_batch_tokens, clock()
        pending, room = scheduler.pending, scheduler.room * scheduler.speculates
        could_draft = (pending == 1) & (room > 0)

        # A row has a draft if its last one was accepted whole and the bonus was guessed.
        exchanges = self._collect()
        ready, rolled_back = self._ready(could_draft, exchanges)
        state = BatchState(
            rows=pending.nonzero()[0],
            context=int(scheduler.length.sum()),
            tokens=min(int(pending.sum()), budget),
            draft_budget=scheduler.draft_budget(budget),
        ).with_rows(ready, rolled_back)
        choice = controller.plan(state)

        # Sure copies can spare a few rows the wait. Many will wait anyway, which hides the copying.
        # Copies that have not been paying are looked up during the pass, only to learn from.
        copies_late = engine.runner.is_async and self._dry_rounds >= _DRY_ROUNDS
        copy: Copy = {}
        if copies_late:
            waited, copies = self._ask(choice, rolled_back, room), None
        elif state.rolled_back <= _SPARABLE_ROWS:
            copy, copies = self._copy(choice, could_draft)
            waited = self._ask(choice, rolled_back, room, copies.sure_rows if copies else None)
        else:
            waited = self._ask(choice, rolled_back, room)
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
        ahead = self._look_ahead(choice, ready, room, plan.slots, plan.draft_counts, expected_s)
        self.learn()
        if copies_late:
            copy, _ = self._copy(choice, could_draft)
        self._tend_sessions(state, room, pending > 1, int8=controller.policy is Policy.AUTO)
        is_disturbed = any(each.is_prefilling for each in self.drafters.values())
        meanwhile()
        if ahead and engine.runner.is_async:
            self._listen(until=launched + _LISTENING_SHARE * expected_s)
        picks = finish()
        self._last_pass_s = pass_s = clock() - launched

        engine.commit(plan, picks)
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
            tripped=self._count_round(),
            gap_s=started - (self._ended_at or started),
        )
        self._ended_at = started + self._last.round_s

    def rest(self) -> None:
        self._ended_at = None
        super().rest()

    def learn(self) -> None:
        super().learn()
        serial, scheduler = self._engine.slots.serial[: len(self._serial)], self._engine.scheduler
        if len(changed := (serial != self._serial).nonzero()[0]):
            self._serial[:] = serial
            self.controller.estimates.forget(changed)
            self._copier.forget(changed)
        if self.controller.policy is Policy.AUTO:
            self._copier.index(scheduler.speculates.nonzero()[0])

    def _copy(self, choice: RoundPlan, could_draft: Mask) -> tuple[Copy, Copies | None]:
        """All that could be copied, to learn from, and the same if it is worth verifying."""
        rows = could_draft.nonzero()[0]
        copy = self._copier.propose(rows) if choice.copies else {}
        copies = appraise(self.controller.estimates, choice, copy, len(rows))
        self._dry_rounds = 0 if copies else self._dry_rounds + 1
        return copy, copies

    def _listen(self, until: float) -> None:
        """Reads the look-aheads that come during a pass. A socket waits whole milliseconds."""
        while ends := [end for each in self.drafters.values() if (end := each.awaited_until)]:
            if (whole_ms := int(1000 * (min(until, max(ends)) - self._clock()))) <= 0:
                break
            self._receive(whole_ms / 1000)

    def _language(self) -> Language:
        return Language.of(self._engine)

    def _cache_salt(self, row: int) -> bytes:
        return self._engine.scheduler.running[row].request.cache_salt

    def _cached_tokens(self, row: int) -> int:
        return self._engine.scheduler.running[row].usage.cached_tokens
