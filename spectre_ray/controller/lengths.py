"""How far drafts should go: a token is worth having while its chance is above its price.

A price is time, counted in the tokens that the target would commit in that time. Taking whatever
beats its price maximises tokens per second over the long run, which the best ratio for each round
by itself does not. A token's reach is the chance that it and all before it are accepted.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from spectre_ray.controller.acceptance import Odds


class Outlook(NamedTuple):
    floors: list[float]  # for each draft step, the least reach so far at which it pays
    gain: float  # tokens, less their prices


NO_OUTLOOK = Outlook([], 0.0)


def outlook(
    odds: Odds, token_prices: Sequence[float], step_prices: Sequence[float], rows: int
) -> Outlook:
    """For one of `rows` rows that share each draft step, with a price for each step allowed."""
    grades = sorted(zip(odds.chances, odds.shares, strict=True), reverse=True)
    floors: list[float] = []
    gain, reach, taken, mean = 0.0, 1.0, 0.0, odds.mean
    for step_price in step_prices:
        sharing = 1 + (rows - 1) * reach
        price = token_prices[min(int(taken + (sharing - 1) / 2), len(token_prices) - 1)]
        floor = _break_even(grades, price, step_price / sharing)
        if floor > 1:
            break
        floors.append(floor)
        verified = sum(share * max(0.0, reach * chance - price) for chance, share in grades)
        gain += max(0.0, verified - step_price / sharing)
        reach, taken = reach * mean, taken + sharing
    return Outlook(floors, gain)


def _break_even(grades: list[tuple[float, float]], token_price: float, step_price: float) -> float:
    """A step is paid for in any case, but only tokens of the best grades need be verified."""
    floor, cost, value = math.inf, step_price, 1e-9
    for chance, share in grades:
        cost, value = cost + share * token_price, value + share * chance
        floor = min(floor, cost / value)
    return floor


def lengths(chances: Sequence[Sequence[float]], token_prices: Sequence[float]) -> list[int]:
    """How much of each row's draft to verify: the best reach first, until one is not worth it.

    A token is decided on before any later one of its row is looked at. So its own value has no
    say in whether it is verified, which rejection sampling needs.
    """
    kept = [0] * len(chances)
    best = [(-row[0], index) for index, row in enumerate(chances) if row]
    heapq.heapify(best)
    for price in token_prices:
        if not best or -best[0][0] <= price:
            break
        reach, index = heapq.heappop(best)
        kept[index] += 1
        if kept[index] < len(chances[index]):
            heapq.heappush(best, (reach * chances[index][kept[index]], index))
    return kept
