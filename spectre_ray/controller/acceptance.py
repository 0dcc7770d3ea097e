"""Learns how likely a draft token is to be accepted, given that those before it were.

A token's log-odds are the sum of three beliefs: about its source as a whole, about its grade (how
sure the source was), and about the request. A surprise moves each in proportion to its doubt, so
a useless drafter is found out in a few tokens, and one hard request does not spoil the next.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.slots import Grades, Ints, Mask, Reals

# Where learning starts, by grade: what SmolLM2-135M and copying achieve for SmolLM2-1.7B.
DRAFTED_CHANCES = (0.25, 0.5, 0.63, 0.72, 0.87, 0.95, 0.98, 0.995)


class CopiedFrom(IntEnum):
    OWN_TEXT = 0
    EARLIER_ANSWER = 1
    PREDICTION = 2


COPIED_CHANCES = {
    CopiedFrom.OWN_TEXT: (0.15, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9),
    CopiedFrom.EARLIER_ANSWER: (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95),
    CopiedFrom.PREDICTION: (0.08, 0.35, 0.6, 0.75, 0.85, 0.93, 0.98),
}

_AGEING = 0.004  # of a belief's first variance comes back with each token
_MEMORY = 256
_MOST_LOG_ODDS, _LONGEST_STEP = 8.0, 3.0


class _Beliefs:
    def __init__(self, log_odds: Reals, variance: float) -> None:
        self.log_odds, self.variance = log_odds, np.full_like(log_odds, variance)
        self.first_variance = variance

    def update(self, which: Any, chances: Reals, accepted: Mask) -> Reals:
        """One Newton step for each belief, on the tokens that name it. Returns their changes."""
        size = len(self.log_odds)
        tokens, surprise, information = (
            np.bincount(which, weights, size)
            for weights in (None, accepted - chances, chances * (1 - chances))
        )
        self.variance /= 1 + self.variance * information
        step = np.minimum(np.maximum(self.variance * surprise, -_LONGEST_STEP), _LONGEST_STEP)
        moved = np.minimum(np.maximum(self.log_odds + step, -_MOST_LOG_ODDS), _MOST_LOG_ODDS)
        change: Reals = (moved - self.log_odds)[which]
        self.log_odds = moved
        regained = 1 - (1 - _AGEING) ** np.minimum(tokens, 8)
        self.variance += regained * np.maximum(0, self.first_variance - self.variance)
        return change


class Acceptance:
    """Of one source of drafts."""

    def __init__(self, chances: Sequence[float], slots: int, is_shared: bool = True) -> None:
        """Unless it `is_shared`, nothing that one request does counts for another."""
        first, common = np.array(chances), 0.5 * is_shared
        self.shares = np.full(len(first), 1 / len(first))  # of tokens that have each grade
        self.rate = RunningMean(memory=_MEMORY)  # over all grades and requests
        self._source = _Beliefs(np.zeros(1), common)
        self._grades = _Beliefs(np.log(first / (1 - first)), common)
        self._requests = _Beliefs(np.zeros(slots), 0.15 if is_shared else 0.5)

    def chances(self, rows: Ints, grades: Grades) -> Reals:
        """For a table of tokens, with a row for each of these requests."""
        shift = self._requests.log_odds[rows] + self._source.log_odds
        return _chance(self._grades.log_odds[grades] + shift[:, None])

    def by_grade(self, rows: Ints) -> Reals:
        """For the mean of these requests."""
        shift = self._requests.log_odds[rows].sum() / max(1, len(rows))
        return _chance(self._grades.log_odds + (self._source.log_odds + shift))

    def forget(self, rows: Ints) -> None:
        """Their slots have new requests."""
        self._requests.log_odds[rows] = 0
        self._requests.variance[rows] = self._requests.first_variance

    def doubt(self) -> None:
        """Lets the next token outweigh what the source has done so far."""
        self._source.variance[:] = 3.0

    def observe(self, rows: Ints, grades: Grades, accepted: Mask) -> None:
        """Each has an entry for each token."""
        if not (count := len(rows)):
            return
        named = (self._source, np.zeros_like(rows)), (self._grades, grades), (self._requests, rows)
        log_odds = np.sum([beliefs.log_odds[which] for beliefs, which in named], axis=0)
        for beliefs, which in named:
            log_odds += beliefs.update(which, _chance(log_odds), accepted)
        self.rate.add(np.count_nonzero(accepted) / count, count)
        weight = count / min(len(self.shares) + self.rate.samples, max(_MEMORY, 2 * count))
        self.shares += weight * (np.bincount(grades, None, len(self.shares)) / count - self.shares)


def _chance(log_odds: Reals) -> Reals:
    chances: Reals = 1 / (1 + np.exp(-log_odds))
    return chances
