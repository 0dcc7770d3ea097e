"""The `auto` policy: finds the drafting that commits the most tokens a second.

A token's reach is the chance that it and all before it are accepted, and so the tokens that it is
expected to add. A price is time, counted in the tokens that the target would commit in that time.
"""

from typing import Any, NamedTuple

import numpy as np

from spectre_ray.channel.messages import Cutoff
from spectre_ray.controller.breaker import grace_s
from spectre_ray.controller.estimates import DrafterEstimates, Estimates
from spectre_ray.controller.policy import MAX_DRAFT
from spectre_ray.controller.rounds import BatchState, Drafting, Prefills
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.slots import Mask, Reals

PROBE_SHARE = 0.01
"""Of the time in which a drafter is left unused may go to finding out if that is still right."""

HOPELESS_PRICE = 0.8
"""For a place in the pass. Even a good drafter would not pay at it, so no probe is needed."""

# Near break-even, the errors of the estimates are larger than the gain. So ask for a margin.
_MARKUP, _SESSION_MARKUP, _LEAST_SPEED_UP = 1.1, 1.5, 1.03
_CUT = 0.9  # a look-ahead is planned a little long, since it is cut to fit each pass
_LOOK_AHEAD_RENT = 0.02  # of the drafter's time, which its own users could have had
_PROBE_PERIOD_S = 1.0  # at least, however little a probe costs
_USUAL_ANSWER_TOKENS = 256
_FIRST_STEPS = 2  # until a step has been timed
_COMPRESS_AT = 0.25  # of a session's worth, if its prefill would take that much

# The choices that are compared, as the axes of one array.
_FLOORS = np.array([0.01, 0.04, 0.08, 0.13, 0.2, 0.28, 0.38, 0.5, 0.65, 0.8])  # of reach, to verify
_AHEAD = np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 15])  # drafts to make during a pass
_WAIT = np.arange(MAX_DRAFT + 1)  # drafts to wait for

# Drafts to average over. Each column has every quantile of the drafter's grades once.
_QUANTILES = np.random.default_rng(0).permuted(
    np.tile((np.arange(48) + 0.5)[:, None] / 48, MAX_DRAFT + 1), axis=0
)


class Strategy(NamedTuple):
    """It holds for as long as the batch and the estimates stay much the same."""

    rows: int
    plain_s: float  # of a round
    drafting: dict[str, Drafting]
    prices: Reals  # of a token, by how many the pass has before it
    speed_up: float


def strategy(estimates: Estimates, state: BatchState, max_batch_tokens: int) -> Strategy:
    rows, cost = len(state.rows), estimates.pass_cost
    plain_s = cost.seconds(Shape(rows, state.context, state.context))
    plain_s += estimates.plain_host_s.value or 0.0
    costs_s = cost.token_seconds(0, max(max_batch_tokens, rows) + 1, state.context / rows)
    prices = _MARKUP * rows / plain_s * costs_s
    drafting = {
        lease_id: _best_drafting(estimates, drafter, state, plain_s, max_batch_tokens - rows)
        if prices[rows] < 1
        else Drafting()
        for lease_id, drafter in estimates.drafters.items()
    }
    speed_up = max((each.speed_up for each in drafting.values()), default=1.0)
    # Where tokens get cheaper, as once all experts are read, the pass will have paid for the dear
    # ones anyway. So none costs more than a later one that it is expected to have.
    expected = slice(max((each.pass_tokens for each in drafting.values()), default=0))
    prices[expected] = np.minimum.accumulate(prices[expected][::-1])[::-1]
    return Strategy(rows, plain_s, drafting, speed_up * prices, speed_up)


def _best_drafting(
    estimates: Estimates, drafter: DrafterEstimates, state: BatchState, plain_s: float, budget: int
) -> Drafting:
    """Compares the steady states of every floor, look-ahead and wait: [floors, ahead, wait]."""
    rows, context = len(state.rows), state.context
    chances, shares = drafter.acceptance.by_grade(state.rows), drafter.acceptance.shares
    width, gain, hit = _outlook(chances, shares)
    ahead = _AHEAD[: 1 if drafter.shares_cores or not drafter.step_cost.is_measured else None]
    looks = (ahead > 0)[:, None]

    # A row keeps its look-ahead if its draft is accepted whole and the bonus was guessed.
    kept = looks * hit[:, None] / (1 - hit[:, ahead, None] + hit[:, None])
    accepted, verified = (
        kept * each[:, ahead, None] + (1 - kept) * each[:, None] for each in (gain, width)
    )
    size: Any = rows * (1 + verified)
    pass_s = estimates.pass_cost.seconds(Shape(size, context, size * (context / rows)))

    served = max(1.0, rows / len(estimates.drafters))
    overhead_s = drafter.overhead_s.value or 0.0
    ahead_s = looks * (1 + ahead[:, None]) * _step_s(drafter, served)
    late_s = np.maximum(looks * _CUT * (overhead_s + ahead_s) - pass_s, 0)
    step_s = _step_s(drafter, np.maximum(served * (1 - kept), 1))
    wait_s = (_WAIT > 0) * (overhead_s + _WAIT * step_s)
    drag = _LOOK_AHEAD_RENT + estimates.drag(drafter, optimism=1)
    waits = (_WAIT > 0) * (1 - kept**served)  # the chance that a round has a row to wait for
    exchanges_s = (looks + waits) * (estimates.exchange_host_s.value or 0.0)
    host_s = (estimates.plain_host_s.value or 0.0) + exchanges_s
    round_s = pass_s + host_s + drag * ahead_s + late_s + waits * wait_s

    longest_s = plain_s + grace_s(plain_s) / 2  # or the reply would risk its deadline
    is_possible = (size <= rows + budget) & (np.maximum(wait_s, ahead_s) <= longest_s)
    if not drafter.step_cost.is_measured:
        is_possible &= _WAIT <= _FIRST_STEPS
    speed_ups = is_possible * (1 + accepted) * plain_s / round_s
    best = floor, index, wait = np.unravel_index(speed_ups.argmax(), speed_ups.shape)
    if (speed_up := float(speed_ups[best])) < _LEAST_SPEED_UP:
        return Drafting()

    drafting = Drafting(
        ahead=int(ahead[index] and 1 + ahead[index]),
        speed_up=speed_up,
        pass_tokens=int(size[best]),
        step_s=_step_s(drafter, served),
        lead_s=overhead_s - float(late_s[best]),
    )
    if not wait:
        return drafting
    # A drafter that sees each step's confidences may go on for longer where it is sure.
    one_step_s, rate = float(np.broadcast_to(step_s, size.shape)[best]), speed_up * rows / plain_s
    most = int((longest_s - overhead_s) / one_step_s) if one_step_s else 0
    token_s = estimates.pass_cost.token_seconds(drafting.pass_tokens, 1, context / rows)[0]
    token_price = float(min(rate * token_s, _FLOORS[floor]))
    cutoff = Cutoff(
        int(wait), chances, shares.copy(), token_price, rate * one_step_s * served / rows
    )
    return drafting._replace(wait=min(max(int(wait), most), MAX_DRAFT), cutoff=cutoff)


def _outlook(chances: Reals, shares: Reals) -> tuple[Reals, Reals, Reals]:
    """By floor and a draft's length: the tokens verified, the tokens accepted, and the chance that
    the drafter's next token after the verified ones is reached and right."""
    grades = np.minimum(shares.cumsum().searchsorted(_QUANTILES), len(shares) - 1)
    reach = chances[grades].cumprod(axis=1)
    each = np.array([np.ones_like(reach[:, 1:]), reach[:, :-1], reach[:, 1:] - reach[:, :-1]])
    is_verified = reach[:, :-1] > _FLOORS[:, None, None]
    sums = np.zeros((3, len(_FLOORS), MAX_DRAFT + 1))
    sums[..., 1:] = (each.transpose(2, 0, 1) @ is_verified.T).transpose(1, 2, 0).cumsum(axis=2)
    width, gain, lost = sums / len(reach)
    return width, gain, reach[:, 0].mean() + lost


def _step_s(drafter: DrafterEstimates, rows: Any) -> Any:
    return drafter.step_cost.seconds(Shape(rows)) if drafter.step_cost.is_measured else 0.0


def _probe_savings_s(drafter: DrafterEstimates) -> float:
    """What is left for a probe's prefill, after its one step. Below zero, none is due."""
    cost_s: float = _step_s(drafter, 1) + (drafter.overhead_s.value or 0.0)
    return PROBE_SHARE * drafter.unused_s - cost_s


def probe(drafter: DrafterEstimates) -> Drafting:
    is_due = drafter.unused_s > _PROBE_PERIOD_S and _probe_savings_s(drafter) > 0
    return Drafting(wait=1, is_probe=True) if is_due else Drafting()


def prefill(
    estimates: Estimates, strategy: Strategy, lease_id: str, of: Prefills
) -> tuple[Mask, Mask]:
    """Which of the requests are worth the drafter's reading, and which only at their two ends."""
    drafter, speed_up = estimates.drafters[lease_id], strategy.drafting[lease_id].speed_up
    lost_s = (of.token_s or 0.0) * estimates.drag(drafter, optimism=-1)  # for each token
    saved_s = strategy.plain_s / strategy.rows * (1 - 1 / speed_up) / _SESSION_MARKUP
    worth_s = saved_s * np.minimum(of.room, _USUAL_ANSWER_TOKENS)
    compress = lost_s * of.unseen > _COMPRESS_AT * worth_s
    cost_s = lost_s * np.where(compress, of.compressed, of.unseen)
    chosen = cost_s < worth_s

    if drafter.shares_cores and (of.token_s is None or not drafter.step_cost.is_measured):
        is_learning = of.is_under_way or (of.has_rows and not drafter.step_cost.is_measured)
        chosen &= (chosen.cumsum() == 1) & (not is_learning)  # one at a time, until its costs show
    # A request stays with its drafter, so a probe must not take one from another that pays.
    has_rival = speed_up == 1 < strategy.speed_up
    is_idle = not (chosen.any() or of.has_rows or of.is_under_way or has_rival)
    if is_idle and strategy.prices[strategy.rows] < HOPELESS_PRICE:
        cheapest = cost_s.argmin()
        chosen[cheapest] = cost_s[cheapest] < _probe_savings_s(drafter)
    return chosen, compress
