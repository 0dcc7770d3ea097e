"""The `auto` policy's decisions: puts a price on time, and buys the drafting that is worth it."""

from collections import defaultdict
from dataclasses import dataclass

from spectre_ray.controller.acceptance import Odds
from spectre_ray.controller.controller import MAX_GAMMA
from spectre_ray.controller.cost import DISTURBED_TRUST, PASS_NOISE, CostCurve, Shape
from spectre_ray.controller.deadline import GRACE_S
from spectre_ray.controller.estimate import Estimate
from spectre_ray.controller.lengths import NO_OUTLOOK, Outlook, outlook
from spectre_ray.controller.payoff import SpeedUp

MAX_DRAFT = MAX_GAMMA - 1
PROBE_SHARE = 0.015
"""Of the time in which a drafter is left unused may go to finding out if that is still right."""

_STEP_NOISE = 0.25
_HOPELESS_PRICE = 0.8  # at which even a good drafter would not pay, so no probe is needed
# Near break-even, the errors of the estimates are larger than the gain. So ask for a margin.
_MARKUP = 1.1
_SESSION_MARKUP = 1.5
_DEPOSIT = 0.25  # of a probe's cost, which rises with the backlog and could outrun the savings
_USUAL_ANSWER_TOKENS = 256
_FIRST_STEPS = 4  # until a step has been timed
_GUESS_OVERHEAD = 1.3  # a look-ahead has one step more than its draft has tokens


@dataclass(frozen=True)
class Prices:
    """For one round."""

    per_second: float  # the tokens that it is worth
    pass_s: float  # with no drafts
    plain_token_s: float  # of one token without speculation
    per_token: list[float]  # for each further draft token in the pass

    @property
    def rule_out_drafts(self) -> bool:
        return self.per_token[0] >= 1


class Auto:
    def __init__(self, free_tokens: int) -> None:
        """A cost that is guessed too high is never tried, so `free_tokens` should not be low."""
        self._free_tokens = free_tokens
        self.pass_cost = CostCurve(PASS_NOISE, free_tokens)
        self.steps = CostCurve(_STEP_NOISE, free_tokens)  # as the target waits for one, by rows
        self._known_steps_s: dict[int, float] = {}  # every row of a round asks the same
        self._shares_cores = False  # with a drafter
        self._speed_ups: defaultdict[int, SpeedUp] = defaultdict(SpeedUp)  # by size of batch
        self._steps_ahead = Estimate(memory=16)
        self._savings_s = 0.0
        self._last_wait_failed = False

    def meet_drafters(self, shares_cores: bool) -> None:
        """What was learnt of the last ones need not hold for these."""
        self._shares_cores, self._savings_s = shares_cores, 0.0
        self.steps, self._known_steps_s = CostCurve(_STEP_NOISE, self._free_tokens), {}

    def prices(self, requests: int, context: int, tokens: int) -> Prices:
        """For a pass of `tokens` before any draft, with `context` over all the `requests`."""
        plain_s = self.pass_cost.seconds(Shape(requests, context, context))
        rate = max(1.0, self._speed_ups[requests.bit_length()].value or 1.0) * requests / plain_s
        costs = self.pass_cost.token_seconds(tokens, requests * MAX_DRAFT, context / requests)
        return Prices(rate, plain_s, plain_s / requests, [_MARKUP * rate * cost for cost in costs])

    def wait(self, prices: Prices, odds: Odds, rows: int) -> Outlook:
        """The draft worth waiting for, for one of `rows` rolled-back rows."""
        step_s = self._step_s(rows)
        most = _steps_within(prices.pass_s + GRACE_S / 2, step_s)
        waiting = outlook(odds, prices.per_token, [prices.per_second * step_s] * most, rows)
        # A row that goes on bare needs only one right guess to have its next draft for nothing.
        forgone = self.look_ahead(prices, odds, rows, 1.0).gain - waiting.gain
        return waiting if waiting.gain > odds.mean / 2 * forgone else NO_OUTLOOK

    def look_ahead(self, prices: Prices, odds: Odds, rows: int, reach: float) -> Outlook:
        """The draft worth making during a pass that accepts all of a row's draft with `reach`."""
        step_s, hit = self._step_s(rows), reach * odds.mean
        drag = self._drag(optimism=1) * _GUESS_OVERHEAD
        if drag >= hit or not step_s:  # drafting after the pass would be cheaper
            return NO_OUTLOOK
        # Steps that outlast the pass are waited for, like any others.
        hidden = _steps_within(prices.pass_s - step_s, step_s)
        most = _steps_within(prices.pass_s - step_s + GRACE_S / 2, step_s)
        shares = [drag / hit] * hidden + [1.0] * (most - hidden)
        return outlook(
            odds, prices.per_token, [prices.per_second * step_s * s for s in shares], rows
        )

    def session_gain(self, prices: Prices, odds: Odds, rows: int) -> float:
        """The tokens that a round of one request would gain, net, by having a drafter."""
        return max(
            self.wait(prices, odds, rows).gain,
            self.look_ahead(prices, odds, rows, 1.0).gain * odds.mean / (1 + odds.mean),
        )

    def session_worth_s(self, prices: Prices, gain: float, room: int) -> float:
        """What a drafter's prefill may cost, for a request with `room` for that many tokens."""
        plain_s = min(room, _USUAL_ANSWER_TOKENS) * prices.plain_token_s
        return plain_s * gain / (1 + gain) / _SESSION_MARKUP

    def background_s(self, drafter_s: float) -> float:
        """What the target loses while its drafter works for `drafter_s` beside it."""
        return drafter_s * self._drag(optimism=-1)

    def pay_for_probe(self, prefill_s: float) -> bool:
        """Buys the drafter's prefill and one step from the savings, partly on credit."""
        cost_s = prefill_s + self._step_s(1)
        if self._savings_s <= _DEPOSIT * cost_s:
            return False
        self._savings_s -= cost_s
        return True

    def observe_wait(self, waited_s: float, steps: int, tokens: int) -> None:
        """No `steps` means that nothing came. Once, that may be a lost frame and not slowness."""
        is_excused = not steps and not self._last_wait_failed
        self._last_wait_failed, steps = not steps, max(1, steps)
        if is_excused:
            return
        self.steps.observe(Shape(max(1, tokens / steps)), waited_s / steps)
        self._known_steps_s = {}

    def observe_look_ahead(self, steps: int, latency_s: float, rows: int) -> None:
        self._steps_ahead.add(steps)
        self.observe_wait(latency_s, steps, steps * max(1, rows))

    def observe_pass(
        self, shape: Shape, pass_s: float, rows_ahead: int, is_disturbed: bool
    ) -> None:
        if rows_ahead:
            overlap_s = (self._steps_ahead.value or _FIRST_STEPS) * self._step_s(rows_ahead)
            shape = shape._replace(overlap_s=overlap_s)
        self.pass_cost.observe(shape, pass_s, trust=DISTURBED_TRUST if is_disturbed else 1)

    def observe_round(self, prices: Prices, requests: int, tokens: int, round_s: float) -> None:
        """Of a round without prefill, which committed `tokens`."""
        self._speed_ups[requests.bit_length()].add(tokens / requests, round_s / prices.pass_s)

    def observe_unused_drafter(self, prices: Prices, round_s: float) -> None:
        if prices.per_token[0] < _HOPELESS_PRICE:
            self._savings_s += PROBE_SHARE * round_s

    def observe_used_drafter(self) -> None:
        self._savings_s = min(0.0, self._savings_s)

    def _drag(self, optimism: float) -> float:
        return 1.0 if self._shares_cores else self.pass_cost.drag(optimism)

    def _step_s(self, rows: int) -> float:
        if rows not in self._known_steps_s and self.steps.is_measured:
            self._known_steps_s[rows] = self.steps.seconds(Shape(rows))
        return self._known_steps_s.get(rows, 0.0)


def _steps_within(seconds: float, step_s: float) -> int:
    return min(MAX_DRAFT, max(0, round(seconds / step_s))) if step_s else _FIRST_STEPS
