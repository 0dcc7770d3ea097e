"""Gives each draft token its chance, and learns from what the target then commits.

A token is judged whenever the target commits its position, whether it was verified or not. So
copying is measured for nothing, and a probe needs no room in the pass.
"""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from spectre_ray.channel.messages import grade_of
from spectre_ray.controller.acceptance import Acceptance, Belief, Odds
from spectre_ray.controller.auto import MAX_DRAFT
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import NO_DRAFT, Draft
from spectre_ray.speculation.borrower import Borrower, Guess
from spectre_ray.speculation.copying import Copier

# Where learning starts, by grade: what SmolLM2-135M and copying achieve for SmolLM2-1.7B.
_DRAFTED_CHANCES = (0.25, 0.5, 0.63, 0.72, 0.87, 0.95, 0.98, 0.995)
_COPIED_CHANCES = (0.15, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
_UNSTATED_CONFIDENCE = 0.5  # of a draft that was ordered under another policy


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
        self._drafters: WeakKeyDictionary[Borrower, Acceptance] = WeakKeyDictionary()
        self._copying = Acceptance(_COPIED_CHANCES)

    def odds(self, row: Generation, borrower: Borrower) -> Odds:
        return self._source(borrower).odds(self._request(row).drafted)

    def doubt(self, borrower: Borrower) -> None:
        self._source(borrower).doubt()

    def offer(
        self, row: Generation, draft: Draft = NO_DRAFT, borrower: Borrower | None = None
    ) -> Offer:
        """The drafter's draft, if there is one, and then a copy."""
        request, chances = self._request(row), list[float]()
        request.offered = []

        def add(tokens: list[int], grades: list[int], source: Acceptance, belief: Belief) -> None:
            by_grade = source.odds(belief).chances
            chances.extend(by_grade[grade] for grade in grades)
            request.offered += [(t, g, source, belief) for t, g in zip(tokens, grades, strict=True)]

        if draft and borrower:
            confidences = draft.confidences or [_UNSTATED_CONFIDENCE] * len(draft)
            grades = [grade_of(confidence) for confidence in confidences]
            add(draft.tokens, grades, self._source(borrower), request.drafted)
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
        self._source(borrower).observe(belief, grade, guess.was_right)

    def _request(self, row: Generation) -> _Request:
        if row not in self._requests:
            self._requests[row] = _Request()
        return self._requests[row]

    def _source(self, borrower: Borrower) -> Acceptance:
        if borrower not in self._drafters:
            self._drafters[borrower] = Acceptance(_DRAFTED_CHANCES)
        return self._drafters[borrower]
