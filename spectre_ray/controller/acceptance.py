"""Learns how likely a draft token is to be accepted, given that those before it were.

A token's log-odds are the sum of three beliefs: about its grade (how sure its source was), about
the source as a whole, and about the request. A surprise moves each in proportion to its doubt, so
a useless drafter is found out in a few tokens, and one hard request does not spoil the next.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from spectre_ray.controller.estimate import Estimate

# Where learning starts, by grade: what SmolLM2-135M and copying achieve for SmolLM2-1.7B.
DRAFTED_CHANCES = (0.25, 0.5, 0.63, 0.72, 0.87, 0.95, 0.98, 0.995)
COPIED_CHANCES = (0.15, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)

_AGEING = 0.004  # of a belief's first variance comes back with each token
_GRADE_MEMORY = 256
_MOST_LOG_ODDS = 8.0


class Belief:
    def __init__(self, log_odds: float = 0.0, variance: float = 0.15) -> None:
        """By default, about a new request."""
        self.log_odds = log_odds
        self.variance = self._first_variance = variance

    def update(self, surprise: float, information: float) -> None:
        moved = self.log_odds + self.variance * surprise
        self.log_odds = min(max(moved, -_MOST_LOG_ODDS), _MOST_LOG_ODDS)
        self.variance *= 1 - self.variance * information
        self.variance += _AGEING * max(0.0, self._first_variance - self.variance)


@dataclass(frozen=True)
class Odds:
    """Of a request's next draft token, by grade."""

    chances: list[float]  # of being accepted
    shares: list[float]  # of having that grade

    @cached_property
    def mean(self) -> float:
        return sum(chance * share for chance, share in zip(self.chances, self.shares, strict=True))


class Acceptance:
    """Of one source of drafts."""

    def __init__(self, chances: Sequence[float]) -> None:
        self._grades = [Belief(math.log(chance / (1 - chance)), 0.5) for chance in chances]
        self._source = Belief(variance=0.5)
        self._shares = [1 / len(chances)] * len(chances)
        self.rate = Estimate(memory=_GRADE_MEMORY)  # over all grades and requests

    def odds(self, request: Belief) -> Odds:
        shift = self._source.log_odds + request.log_odds
        return Odds([_chance(grade.log_odds + shift) for grade in self._grades], self._shares)

    def doubt(self) -> None:
        """Lets the next token outweigh what the source has done so far."""
        self._source.variance = 3.0

    def observe(self, request: Belief, grade: int, accepted: bool) -> None:
        beliefs = self._grades[grade], self._source, request
        chance = _chance(sum(belief.log_odds for belief in beliefs))
        information = chance * (1 - chance)
        damping = 1 + information * sum(belief.variance for belief in beliefs)
        for belief in beliefs:
            belief.update((accepted - chance) / damping, information / damping)
        self.rate.add(accepted)
        memory = min(len(self._shares) + self.rate.samples, _GRADE_MEMORY)
        self._shares = [
            share + ((index == grade) - share) / memory for index, share in enumerate(self._shares)
        ]


def _chance(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
