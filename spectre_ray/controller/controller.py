"""Makes every choice about drafting: from the batch's state to the round's plan."""

from collections.abc import Sequence

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.controller import auto
from spectre_ray.controller.estimates import Estimates
from spectre_ray.controller.policy import Mode, Policy, rollback_threshold
from spectre_ray.controller.rounds import BatchState, Drafting, Prefills, Round, RoundPlan
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.slots import Mask

_RETHINK_S = 0.15  # `auto` keeps a strategy this long, once it has had it for some rounds
_SETTLING_ROUNDS = 8
_SAME_BATCH = 0.15  # a change in its size that calls for no new strategy
_RETIMING_ROUNDS = 3000  # times the square of the share of time that drafts save
_EXPLORING_ROUNDS, _EXPLORING_PRICE = 64, 0.25  # one round in so many verifies at a discount
_FLAT_ROWS = 3  # too few to make any device compute-bound


class Controller:
    """`plan` and `prefill` may be asked at any time. `learn` is told of each round."""

    def __init__(self, policy: Policy, gamma: int, limits: Limits, on_cpu: bool = True) -> None:
        self.policy, self.gamma = policy, gamma
        self.estimates = Estimates(limits.max_running_requests, limits.free_tokens, on_cpu)
        self._max_batch_tokens = limits.max_batch_tokens
        self._strategy: auto.Strategy | None = None
        self._age_rounds, self._age_s = 0, 0.0
        self._rounds = 0
        self._timed_at: dict[int, int] = {}  # the last plain round, by the scale of its batch

    @property
    def r_star(self) -> float | None:
        """`auto` has no use for it and no fixed γ, so there it is for the drafts that it chose."""
        known = self.estimates
        pass_s, step_s = known.pass_s.value, known.draft_step_s.value
        if not (pass_s and step_s and (length := known.accepted_length.value)):
            return None
        gamma = 1 + (known.draft_length.value or 0) if self.policy is Policy.AUTO else self.gamma
        return rollback_threshold(gamma, pass_s, step_s, length)

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self.estimates.set_leases(leases)
        self._strategy = None

    def plan(self, state: BatchState) -> RoundPlan:
        if self.policy is Policy.AUTO:
            return self._auto_plan(state)
        if self.policy is Policy.OFF or not state.ready_rows:
            return RoundPlan()
        # The paper's: one mode for the whole batch, and γ tokens for every row.
        if self.policy is Policy.HYBRID:
            # Until r* is known, wait: drafted rows are what it is estimated from.
            goes_on = state.rolled_back / state.ready_rows <= (self.r_star or 0.0)
        else:
            goes_on = self.policy is Policy.PARALLEL
        ahead = 0 if self.policy is Policy.ORDINARY else self.gamma
        drafting = Drafting(0 if goes_on else self.gamma - 1, ahead)
        mode = Mode.PARALLEL if goes_on else Mode.ORDINARY
        return RoundPlan(dict.fromkeys(self.estimates.drafters, drafting), mode=mode)

    def prefill(self, lease_id: str, state: BatchState, of: Prefills) -> tuple[Mask, Mask]:
        """Which of the requests the drafter should read, and which only the two ends of."""
        known, everyone = self.estimates, np.ones(len(of.room), np.bool_)
        pass_s, step_s = known.pass_s.value, known.draft_step_s.value
        # Where a look-ahead is too slow to hide behind a pass, a shorter context speeds it up.
        is_slow = bool(pass_s and step_s and self.gamma * step_s > pass_s)
        if self.policy is not Policy.AUTO:
            return everyone, everyone & is_slow

        chosen, compress = auto.prefill(known, self._strategy_for(state), lease_id, of)
        return chosen, compress | is_slow

    def learn(self, round_: Round) -> None:
        """Also thinks ahead for `plan`, since a pass may hide this call and never that one."""
        self.estimates.observe(round_)
        rows = len(round_.state.rows)
        if rows == round_.plan.counts.sum() and self.estimates.is_fair_timing(round_):
            self._timed_at[rows.bit_length()] = self._rounds
        self._rounds += 1
        self._age_rounds += 1
        self._age_s += round_.round_s
        if any(each.is_probe for each in round_.choice.drafting.values()) and round_.exchanges:
            self._age_s = _RETHINK_S
        is_stale = self._age_rounds <= _SETTLING_ROUNDS or self._age_s >= _RETHINK_S
        if self.policy is not Policy.AUTO:
            self._strategy = None
        elif is_stale and round_.could_draft:
            self._rethink(round_.state)
        elif is_stale:
            self._strategy = None

    def _auto_plan(self, state: BatchState) -> RoundPlan:
        strategy = self._strategy_for(state)
        prices = strategy.prices[state.tokens :][: state.draft_budget]
        if not len(prices) or prices[0] >= 1 or self._needs_plain_pass(state, strategy):
            return RoundPlan(prices=prices[:0])
        drafting = strategy.drafting
        if prices[0] < auto.HOPELESS_PRICE:
            drafting = {
                lease_id: each if each.wait or each.ahead else auto.probe(drafter)
                for lease_id, drafter in self.estimates.drafters.items()
                for each in [drafting[lease_id]]
            }
        # Or a pass size that is wrongly thought dear would never be run, and so never corrected.
        if strategy.speed_up > 1 and self._rounds % _EXPLORING_ROUNDS == 0:
            prices = _EXPLORING_PRICE * prices
        return RoundPlan(drafting, prices, copies=True)

    def _needs_plain_pass(self, state: BatchState, strategy: auto.Strategy) -> bool:
        """Drafts are judged against plain decoding, so that is timed at each scale. It is timed
        again the sooner, the less they seem to gain: a small error could then be all of it."""
        if not _FLAT_ROWS < (rows := len(state.rows)) == state.tokens:
            return False
        timed_at, saved = self._timed_at.get(rows.bit_length()), 1 - 1 / strategy.speed_up
        return timed_at is None or 0 < _RETIMING_ROUNDS * saved**2 < self._rounds - timed_at

    def _strategy_for(self, state: BatchState) -> auto.Strategy:
        strategy = self._strategy
        if strategy and abs(len(state.rows) - strategy.rows) <= _SAME_BATCH * strategy.rows:
            return strategy
        self._age_rounds = 0
        return self._rethink(state)

    def _rethink(self, state: BatchState) -> auto.Strategy:
        self._strategy = auto.strategy(self.estimates, state, self._max_batch_tokens)
        self._age_s = 0.0
        return self._strategy
