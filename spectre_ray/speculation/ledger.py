"""Keeps a target's books for its operators: totals, each drafter's tally, and what it all earns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.baseline import Baseline, plain_seconds
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.payoff import Payoff, SpeedUp
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.controller.rounds import Round
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.plan import Shape

COPYING = ""
"""In place of a drafter's model, for the drafts that a target copies from text."""

_UNREAD = "the drafter has not read the prompts: it is still at it, or that would not pay"
_DEAR_PRICE = 1 / 3  # of a draft token, in plain ones: from here on, the batch's size is to blame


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


class Waits(Struct):
    """Sums over every round that had a drafter, prefill or not."""

    rounds: int = 0
    round_s: float = 0.0
    wait_s: float = 0.0  # outside their passes: for drafts, and on the host

    @property
    def share(self) -> float | None:
        return self.wait_s / self.round_s if self.round_s else None


class Tally(Struct):
    """Counts over one lease's life."""

    drafted: int = 0  # tokens that were verified
    accepted: int = 0
    rounds: dict[Mode, int] = field(default_factory=lambda: dict.fromkeys(Mode, 0))
    missed_deadlines: int = 0
    breaker_trips: int = 0


class Account(Struct):
    """Of the rounds that one source of drafts had a part in. The saving is the difference."""

    plain_s: float = 0.0  # that their tokens would have taken with no drafts, by estimate
    target_s: float = 0.0  # that they took, waits included


@dataclass
class LeaseUse:
    """What a target has lately made of one lease."""

    asked_at: float | None = None
    off_reason: str | None = None  # if the last round left it alone


class _Part(NamedTuple):
    """A source's, in a round."""

    weight: int  # by which the round's time is shared: the tokens verified, and one for taking part
    accepted: int


class Ledger:
    """It judges the drafter, so unlike a response's counts it goes on past an answer's end."""

    def __init__(self, controller: Controller, slots: int) -> None:
        self.totals, self.payoff, self.busy_s = Totals(), Payoff(), 0.0
        self.effort, self.waits = Effort(), Waits()
        self.tallies: dict[str, Tally] = {}  # by lease id
        self.usage: dict[str, LeaseUse] = {}  # likewise
        self.accounts = {COPYING: Account()}  # by the drafter's model, or `COPYING`
        self.decoded_at: float | None = None  # when the speed-up was last brought up to date
        self.baseline = Baseline(slots)
        self._controller, self._plain_gap_s = controller, RunningMean(memory=64)
        self._models: dict[str, str] = {}  # by lease id
        self._weights: dict[str, int] = {}  # of the last round that any source had a part in
        self._start_afresh()

    def set_leases(self, leases: Sequence[Lease]) -> None:
        if leases and not any(lease.id in self.tallies for lease in leases):
            self._start_afresh()
        self.tallies = {lease.id: self.tallies.get(lease.id) or Tally() for lease in leases}
        self.usage = {lease.id: self.usage.get(lease.id) or LeaseUse() for lease in leases}
        self._models = {lease.id: model_named_in(lease.drafter) for lease in leases}
        for model in self._models.values():
            self.accounts.setdefault(model, Account())

    def record(self, round_: Round, now: float) -> None:
        state, totals = round_.state, self.totals
        self.busy_s += round_.round_s
        self._record_effort(round_)
        self._record_saving(round_, self._record_drafts(round_, now))
        self._record_mode(round_)
        if self.tallies:
            self.waits.rounds += 1
            self.waits.round_s += round_.round_s
            self.waits.wait_s += round_.round_s - round_.pass_s
        if state.ready_rows and round_.is_pure_decoding:
            totals.rounds += 1
            totals.pass_s += round_.pass_s
            totals.rows += state.ready_rows
            totals.rollbacks += state.rolled_back
        if round_.could_draft and round_.is_pure_decoding:
            cost, committed = self._controller.estimates.pass_cost, int(round_.picks.counts.sum())
            rows, self.decoded_at = len(state.rows), now
            self.payoff.observe_decoding(cost, rows, state.context, committed, round_.round_s)
        else:
            self.payoff.observe_unhelpable(round_.round_s)

    def _start_afresh(self) -> None:
        """So that a new drafter is not shown with its predecessor's figures."""
        self.mode = Mode.PARALLEL if self._controller.policy is Policy.PARALLEL else Mode.ORDINARY
        self.off_reason: str | None = None  # for the last time that the mode was off
        self.payoff.speed_up = SpeedUp()

    def _record_effort(self, round_: Round) -> None:
        known, counts = self._controller.estimates, round_.picks.counts
        if known.pass_cost.is_measured:
            lone_s = known.pass_cost.seconds(Shape(1))
            tokens = int(counts.sum()) / max(1, int(np.count_nonzero(counts)))
            plain_s = lone_s + (known.plain_host_s.value or 0.0)
            self.effort.add(round_.round_s, round_.pass_s - lone_s, tokens, plain_s)
            self.effort.add_prompts(round_.plan, round_.pass_s - lone_s)

    def _record_drafts(self, round_: Round, now: float) -> dict[str, _Part]:
        """Returns the part of each source that had one."""
        plan, totals, parts = round_.plan, self.totals, {}
        if copied := int((plan.draft_counts - plan.drafted).sum()):
            right = int(np.maximum(round_.picks.counts - 1 - plan.drafted, 0).sum())
            totals.copied += copied
            totals.copied_accepted += right
            parts[COPYING] = _Part(1 + copied, right)
        for lease_id in self.tallies if round_.is_disturbed else round_.ahead:
            parts[self._models[lease_id]] = _Part(1, 0)
        for exchange in round_.exchanges:
            rows, drafted, right = round_.verified(exchange.draft) if exchange.draft else (0, 0, 0)
            totals.draft_steps += exchange.steps
            totals.draft_s += exchange.busy_s
            totals.drafted_rows += rows
            totals.accepted += right
            self.tallies[exchange.lease_id].drafted += drafted
            self.tallies[exchange.lease_id].accepted += right
            self.usage[exchange.lease_id].asked_at = now
            weight, accepted = parts.get(model := self._models[exchange.lease_id], (1, 0))
            parts[model] = _Part(weight + drafted, accepted + right)
        return parts

    def _record_saving(self, round_: Round, parts: dict[str, _Part]) -> None:
        """A source is credited with its accepted tokens. All else is shared out by weight."""
        known, (passes, batch) = self._controller.estimates, self.baseline.advance(round_)
        gap_s = min(round_.gap_s, round_.pass_s / 4)  # a stall is no cost of either kind of round
        if not parts and round_.is_pure_decoding:
            self._plain_gap_s.add(gap_s)
        if parts:
            self._weights = {source: part.weight for source, part in parts.items()}
        elif self.baseline.has_stragglers and self._controller.policy is not Policy.OFF:
            parts = {source: _Part(weight, 0) for source, weight in self._weights.items()}
        if not (parts and batch and known.pass_cost.is_measured):
            return
        plain_gap_s = min(gap_s, self._plain_gap_s.value or gap_s)
        plain_s, token_s = plain_seconds(round_, passes, batch, known, plain_gap_s)
        weights, accepted = map(sum, zip(*parts.values(), strict=True))
        for source, part in parts.items():
            account, share = self.accounts[source], part.weight / weights
            account.plain_s += share * (plain_s - accepted * token_s) + part.accepted * token_s
            account.target_s += share * (round_.round_s + gap_s)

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
        if not round_.could_draft:
            return
        for lease_id, tally in self.tallies.items():
            tally.rounds[self.mode if round_.state.ready.get(lease_id) else Mode.OFF] += 1
            self.usage[lease_id].off_reason = self._why_unused(lease_id, round_)

    def _why_unused(self, lease_id: str, round_: Round) -> str | None:
        if lease_id in round_.tripped:
            return "its breaker was open"
        if self.mode is Mode.OFF:
            return self.off_reason
        if round_.state.ready.get(lease_id):
            return None
        return "other drafters have the requests" if round_.state.ready_rows else _UNREAD


def model_named_in(replica_id: str) -> str:
    return replica_id.rpartition("#")[0] or replica_id


def _off_reason(round_: Round) -> str:
    """A drafter that is not worth asking is sent no prompts, so unread ones are no cause."""
    choice = round_.choice
    if any(each.speed_up > 1 for each in choice.drafting.values()):
        return "this round had no use for a draft" if round_.state.ready_rows else _UNREAD
    if choice.prices is None or not choice.copies or choice.prices[0] > _DEAR_PRICE:
        return "the batch is compute-bound, so a draft token costs more than it can save"
    return "the drafter is wrong too often, or too slow, to save time"
