"""Keeps a target's books for its operators: totals, each drafter's tally, and what it all earns."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.payoff import Payoff
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.controller.rounds import Round
from spectre_ray.engine.plan import Shape


class Totals(Struct):
    """Sums over the rounds that speculated: a difference of two gives T_T, T_D, L and r."""

    rounds: int = 0
    pass_s: float = 0.0
    rows: int = 0
    rollbacks: int = 0
    drafted_rows: int = 0
    accepted: int = 0
    draft_steps: int = 0
    draft_s: float = 0.0
    copied: int = 0
    copied_accepted: int = 0


class Tally(Struct):
    """Counts over one lease's life."""

    drafted: int = 0  # tokens that were verified
    accepted: int = 0
    rounds: dict[Mode, int] = field(default_factory=lambda: dict.fromkeys(Mode, 0))
    missed_deadlines: int = 0
    breaker_trips: int = 0


class Ledger:
    """It judges the drafter, so unlike a response's counts it goes on past an answer's end."""

    def __init__(self, controller: Controller) -> None:
        self.totals, self.payoff, self.busy_s = Totals(), Payoff(), 0.0
        self.effort = Effort()
        self.tallies: dict[str, Tally] = {}  # by lease id
        self.mode = Mode.PARALLEL if controller.policy is Policy.PARALLEL else Mode.ORDINARY
        self.off_reason: str | None = None  # for the last time that the mode was off
        self._controller = controller

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self.tallies = {lease.id: self.tallies.get(lease.id) or Tally() for lease in leases}

    def record(self, round_: Round) -> None:
        state, totals = round_.state, self.totals
        self.busy_s += round_.round_s
        self._record_effort(round_)
        self._record_drafts(round_)
        self._record_mode(round_)
        if state.ready_rows and round_.is_pure_decoding:
            totals.rounds += 1
            totals.pass_s += round_.pass_s
            totals.rows += state.ready_rows
            totals.rollbacks += state.rolled_back
        if round_.could_draft and round_.is_pure_decoding:
            cost, committed = self._controller.estimates.pass_cost, int(round_.picks.counts.sum())
            rows = len(state.rows)
            self.payoff.observe_decoding(cost, rows, state.context, committed, round_.round_s)
        else:
            self.payoff.observe_unhelpable(round_.round_s)

    def _record_effort(self, round_: Round) -> None:
        known, counts = self._controller.estimates, round_.picks.counts
        if known.pass_cost.is_measured:
            lone_s = known.pass_cost.seconds(Shape(1))
            tokens = int(counts.sum()) / max(1, int(np.count_nonzero(counts)))
            plain_s = lone_s + (known.plain_host_s.value or 0.0)
            self.effort.add(round_.round_s, round_.pass_s - lone_s, tokens, plain_s)
            self.effort.add_prompts(round_.plan, round_.pass_s - lone_s)

    def _record_drafts(self, round_: Round) -> None:
        plan, totals = round_.plan, self.totals
        totals.copied += int((plan.draft_counts - plan.drafted).sum())
        totals.copied_accepted += int(np.maximum(round_.picks.counts - 1 - plan.drafted, 0).sum())
        for exchange in round_.exchanges:
            totals.draft_steps += exchange.steps
            totals.draft_s += exchange.busy_s
            if exchange.draft:
                rows, drafted, right = round_.verified(exchange.draft)
                totals.drafted_rows += rows
                totals.accepted += right
                self.tallies[exchange.lease_id].drafted += drafted
                self.tallies[exchange.lease_id].accepted += right

    def _record_mode(self, round_: Round) -> None:
        if mode := round_.choice.mode:
            self.mode = mode
        elif self._controller.policy is Policy.AUTO:
            if round_.waited:
                self.mode = Mode.ORDINARY
            elif round_.ahead or round_.plan.drafted.any():
                self.mode = Mode.PARALLEL
            elif round_.could_draft:
                self.mode, self.off_reason = Mode.OFF, _off_reason(round_)
        for lease_id, tally in self.tallies.items():
            is_in_use = round_.state.ready.get(lease_id)
            tally.rounds[self.mode if is_in_use else Mode.OFF] += round_.could_draft


def _off_reason(round_: Round) -> str:
    if not round_.choice.copies:
        return "in a pass of this size, a draft token costs more than it can save"
    if not round_.state.ready_rows:
        return "the drafter has not read the prompts: it is still at it, or that would not pay"
    return "a draft step costs more than its token is likely to save"
