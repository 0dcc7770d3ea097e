"""All that a target has learnt from its rounds: costs, chances, and the paper's four averages."""

from collections.abc import Sequence

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.acceptance import (
    COPIED_CHANCES,
    DRAFTED_CHANCES,
    Acceptance,
    CopiedFrom,
)
from spectre_ray.controller.cost import DISTURBED_TRUST, PASS_NOISE, STEP_NOISE, CostCurve
from spectre_ray.controller.rounds import Draft, Exchange, Round
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.slots import COLUMNS, Ints


class DrafterEstimates:
    def __init__(self, shares_cores: bool, slots: int, free_tokens: int) -> None:
        self.shares_cores = shares_cores
        self.acceptance = Acceptance(DRAFTED_CHANCES, slots)
        self.step_cost = CostCurve(STEP_NOISE, free_tokens)  # by rows
        self.overhead_s = RunningMean(memory=16)  # of an ask: both hosts, the channel and its queue
        self.step_s = RunningMean(memory=64)
        self.accepted_length = RunningMean(memory=256)
        self.unused_s = 0.0  # since it was last asked for a draft
        self._was_late = False

    def observe(self, exchange: Exchange, is_probe: bool) -> None:
        if is_probe:  # it must be able to overturn what has kept the drafter unused
            self.acceptance.doubt()
            self.step_cost.doubt()
            self.overhead_s = RunningMean(memory=16)
        if steps := exchange.steps:
            self.step_s.add(exchange.busy_s / steps)
            self.step_cost.observe(Shape(exchange.tokens / steps), exchange.busy_s / steps)
            self.overhead_s.add(max(0.0, exchange.elapsed_s - exchange.busy_s))
        elif self._was_late:  # once, it may be a lost frame and not slowness
            self.step_cost.observe(Shape(1), exchange.elapsed_s)
        self._was_late, self.unused_s = not steps, 0.0


class Estimates:
    def __init__(self, slots: int, free_tokens: int, on_cpu: bool) -> None:
        """A cost that is guessed too high is never tried, so `free_tokens` should not be low."""
        self.drafters: dict[str, DrafterEstimates] = {}  # by lease id
        self.copying = {  # a client writes its prediction, and so could spoil what others get
            text: Acceptance(chances, slots, is_shared=text is not CopiedFrom.PREDICTION)
            for text, chances in COPIED_CHANCES.items()
        }
        self.pass_cost = CostCurve(PASS_NOISE, free_tokens)
        self.plain_host_s = RunningMean(memory=32)  # of a round, outside its pass and its waits
        self.exchange_host_s = RunningMean(memory=32)  # what each exchange adds to that
        self.pass_s = RunningMean(memory=16)  # T_T
        self._slots, self._free_tokens, self._on_cpu = slots, free_tokens, on_cpu
        self._start_afresh()

    def _start_afresh(self) -> None:
        """These are over all its drafters, and say nothing about their successors."""
        self.draft_step_s = RunningMean(memory=16)  # T_D
        self.accepted_length = RunningMean(memory=64)  # L
        self.draft_length = RunningMean(memory=64)  # γ−1, as it turns out
        self.rollback_ratio = RunningMean(memory=32)  # r

    def drag(self, drafter: DrafterEstimates, optimism: float) -> float:
        """The share of the drafter's time that a pass beside it loses. CPUs may share a bus."""
        if drafter.shares_cores:
            return 1.0
        return self.pass_cost.drag(optimism) if self._on_cpu else 0.0

    def is_fair_timing(self, round_: Round) -> bool:
        """A drafter's prefill on the same cores can make a pass several times as long."""
        return not (round_.is_disturbed and any(d.shares_cores for d in self.drafters.values()))

    def set_leases(self, leases: Sequence[Lease]) -> None:
        if leases and not any(lease.id in self.drafters for lease in leases):
            self._start_afresh()
        self.drafters = {
            lease.id: self.drafters.get(lease.id)
            or DrafterEstimates(lease.shares_cores, self._slots, self._free_tokens)
            for lease in leases
        }

    def forget(self, rows: Ints) -> None:
        """Their slots have new requests."""
        for source in (
            *self.copying.values(),
            *(each.acceptance for each in self.drafters.values()),
        ):
            source.forget(rows)

    def observe(self, round_: Round) -> None:
        state, is_graded = round_.state, round_.choice.is_graded
        for each in self.drafters.values():
            each.unused_s += round_.round_s
        for exchange in round_.exchanges:
            if drafter := self.drafters.get(exchange.lease_id):
                asked = round_.choice.drafting.get(exchange.lease_id)
                drafter.observe(exchange, is_probe=bool(asked and asked.is_probe))
                if exchange.draft:
                    self._observe_lengths(drafter, *round_.verified(exchange.draft))
                if is_graded and exchange.guesses:
                    drafter.acceptance.observe(*exchange.guesses)
                if is_graded and exchange.draft:
                    draft = _unguessed(exchange.lease_id, exchange.draft, round_)
                    _judge(drafter.acceptance, draft, round_)
            if exchange.steps:
                self.draft_step_s.add(exchange.busy_s / exchange.steps)
        for text, copy in round_.copy.items():
            _judge(self.copying[text], copy, round_)
        if state.ready_rows:
            self.rollback_ratio.add(state.rolled_back / state.ready_rows)
        self._observe_times(round_)

    def _observe_lengths(
        self, drafter: DrafterEstimates, rows: int, drafted: int, accepted: int
    ) -> None:
        if rows:
            self.draft_length.add(drafted / rows, rows)
            self.accepted_length.add(1 + accepted / rows, rows)
            drafter.accepted_length.add(1 + accepted / rows, rows)

    def _observe_times(self, round_: Round) -> None:
        pass_s, overlap_s = round_.pass_s, 0.0
        for lease_id in round_.ahead.keys() & self.drafters.keys():
            drafter = self.drafters[lease_id]
            drafting_s = round_.choice.drafting[lease_id].ahead * (drafter.step_s.value or 0.0)
            if drafter.shares_cores:
                pass_s = max(pass_s - drafting_s, pass_s / 2)
            elif self._on_cpu:
                overlap_s = max(overlap_s, min(drafting_s, pass_s))
        trust = DISTURBED_TRUST if round_.is_disturbed else 1
        if self.is_fair_timing(round_) or not self.pass_cost.is_measured:
            self.pass_cost.observe(round_.plan.shape, pass_s, trust, overlap_s)

        if round_.is_pure_decoding:  # a prefill chunk is no part of T_T
            if round_.state.ready_rows:
                self.pass_s.add(round_.pass_s)
            waited_s = sum(exchange.waited_s for exchange in round_.exchanges)
            # A stall is not a cost of the plan, and must not scare the next ones off it.
            host_s = min(round_.round_s - round_.pass_s - waited_s, round_.pass_s / 4)
            if round_.exchanges:
                extra_s = max(0.0, host_s - (self.plain_host_s.value or 0.0))
                self.exchange_host_s.add(extra_s / len(round_.exchanges))
            else:
                self.plain_host_s.add(host_s)


def _unguessed(lease_id: str, draft: Draft, round_: Round) -> Draft:
    """A look-ahead guesses the first unverified token again, and it must not count twice."""
    if lease_id not in round_.ahead:
        return draft
    return draft._replace(counts=round_.plan.drafted[round_.plan.slots.searchsorted(draft.rows)])


def _judge(source: Acceptance, draft: Draft, round_: Round) -> None:
    """A token is judged whenever the target commits its position, whether it was verified or not.

    So copying is measured for nothing, and a probe needs no room in the pass.
    """
    picks, places = round_.picks, round_.plan.slots.searchsorted(draft.rows)
    width = min(draft.tokens.shape[1], picks.tokens.shape[1])
    is_right = draft.tokens[:, :width] == picks.tokens[places, :width]
    is_judged = COLUMNS[:width] < np.minimum(draft.counts, picks.counts[places])[:, None]
    is_judged[:, 1:] &= np.logical_and.accumulate(is_right[:, :-1], axis=1)
    judged = is_judged.nonzero()
    source.observe(draft.rows[judged[0]], draft.grades[judged], is_right[judged])
