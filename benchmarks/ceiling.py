"""The most that a pair's costs allow, with no host time: what `auto` is held against.

It plays an emulated drafter's script under every steady way of drafting, and shares no code with
the controller. Each way waits for some tokens, looks ahead by some, and verifies a token only if
the chance of reaching it is above a floor.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from spectre_ray.emulation.costs import PassCosts
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.request import Sampling

_ROWS, _ROUNDS, _LONGEST = 512, 40, 15
_WAYS = range(11), (0, 1, 2, 3, 4, 6, 8, 11, 15), (0, 0.1, 0.2, 0.3, 0.4, 0.55)


class Side(NamedTuple):
    costs: PassCosts
    context: float  # of each row, in mid-answer

    def seconds(self, rows: float, tokens: float) -> float:
        return self.costs.seconds(Shape(tokens, rows * self.context, tokens * self.context))


def ceiling(target: Side, drafter: Side, rows: int, acceptance: float) -> float:
    """Times plain decoding."""
    best = 1.0
    for wait, ahead, floor in product(*_WAYS):
        tokens, width, kept = _play(acceptance, wait, ahead, floor)
        bare = max(1.0, rows * (1 - kept))
        waiting_s = (1 - kept**rows) * wait * drafter.seconds(bare, bare)
        ahead_s = bool(ahead) * (1 + ahead) * drafter.seconds(rows, rows)
        round_s = waiting_s + max(target.seconds(rows, rows * width), ahead_s)
        best = max(best, tokens * target.seconds(rows, rows) / round_s)
    return best


@cache
def _play(acceptance: float, wait: int, ahead: int, floor: float) -> tuple[float, float, float]:
    """A row's mean tokens in a round, its share of the pass, and how often its look-ahead holds."""
    is_right, confidences = _script(acceptance)
    at, holds, sums = np.zeros((_ROWS, 1), np.int64), np.zeros(_ROWS, np.bool_), np.zeros(3)
    for _ in range(_ROUNDS):
        next_ones = np.arange(_ROWS)[:, None], at + np.arange(_LONGEST + 1)
        likely = (confidences[next_ones].cumprod(axis=1) > floor).sum(axis=1)
        verified = np.minimum(likely, np.where(holds, ahead, wait))
        right = is_right[next_ones].cumprod(axis=1).sum(axis=1)
        gained, holds = 1 + np.minimum(right, verified), (right > verified) & (ahead > 0)
        at += gained[:, None]
        sums += gained.mean(), 1 + verified.mean(), holds.mean()
    tokens, width, kept = (sums / _ROUNDS).tolist()
    return tokens, width, kept


@cache
def _script(acceptance: float) -> tuple[np.ndarray, np.ndarray]:
    script = RandomScript(np.arange(1000, dtype=np.int32), acceptance)
    requests = [Sampling(fingerprint=row) for row in range(_ROWS)]
    positions = np.tile(np.arange((_ROUNDS + 1) * (_LONGEST + 1)), (_ROWS, 1))
    guesses, confidences = script.guesses(requests, positions)
    return guesses == script.answers(requests, positions), confidences
