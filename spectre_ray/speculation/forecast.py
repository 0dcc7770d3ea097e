"""Gives each draft token its chance, and learns from what the target then commits.

A token is judged whenever the target commits its position, whether it was verified or not. So
copying is measured for nothing, and a probe needs no room in the pass.
"""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from spectre_ray.channel.messages import grade_of
from spectre_ray.controller.acceptance import COPIED_CHANCES, Acceptance, Belief, Odds
from spectre_ray.controller.auto import MAX_DRAFT
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import NO_DRAFT, Draft
from spectre_ray.speculation.borrower import Borrower, Guess
from spectre_ray.speculation.copying import Copier


class Offer(NamedTuple):
    """All that a row could have verified."""

    draft: Draft
    chances: list[float]


@dataclass
class _Request:
    copier: Copier = field(default_factory=Copier)
    drafted: Belief = field(default_factory=Belief)
    copied: Belief = field(default_factory=Belief)
    offered: list[tuple[int, int, Acceptance, Belief]] = field(default_factory=list)
    """This round's tokens, each with its grade, its source and the belief that goes with that."""


class Forecaster:
    def __init__(self) -> None:
        self._requests: WeakKeyDictionary[Generation, _Request] = WeakKeyDictionary()
        self._copying = Acceptance(COPIED_CHANCES)

    def odds(self, row: Generation, borrower: Borrower) -> Odds:
        return borrower.acceptance.odds(self._request(row).drafted)

    def copy_chance(self, row: Generation) -> float:
        """That a copy has the next token right."""
        request = self._request(row)
        _, grades = request.copier.continuation(row.tokens, [], 1)
        return self._copying.odds(request.copied).chances[grades[0]] if grades else 0.0

    def offer(self, row: Generation, draft: Draft, borrower: Borrower | None) -> Offer:
        """The drafter's draft, if there is one, and then a copy."""
        request, chances = self._request(row), list[float]()
        request.offered = []

        def add(tokens: list[int], grades: list[int], source: Acceptance, belief: Belief) -> None:
            by_grade = source.odds(belief).chances
            chances.extend(by_grade[grade] for grade in grades)
            request.offered += [(t, g, source, belief) for t, g in zip(tokens, grades, strict=True)]

        if draft and borrower:
            grades = [grade_of(confidence) for confidence in draft.confidences]
            add(draft.tokens, grades, borrower.acceptance, request.drafted)
        else:
            draft = NO_DRAFT
        room = max(0, min(MAX_DRAFT, row.draft_room) - len(draft))
        copied, grades = request.copier.continuation(row.tokens, draft.tokens, room)
        add(copied, grades, self._copying, request.copied)
        return Offer(replace(draft, tokens=draft.tokens + copied, copied=len(copied)), chances)

    def judge(self, row: Generation, committed: list[int]) -> None:
        request = self._request(row)
        for (token, grade, source, belief), truth in zip(request.offered, committed, strict=False):
            source.observe(belief, grade, token == truth)
        request.offered = []

    def judge_guess(self, row: Generation, borrower: Borrower, guess: Guess) -> None:
        belief, grade = self._request(row).drafted, grade_of(guess.confidence)
        borrower.acceptance.observe(belief, grade, guess.was_right)

    def _request(self, row: Generation) -> _Request:
        if row not in self._requests:
            self._requests[row] = _Request()
        return self._requests[row]
