"""Drafts from a request's `prediction`: the text that its client expects the answer to be like."""

import numpy as np

from spectre_ray.engine.slots import Tokens
from spectre_ray.speculation.ngrams import AHEAD, BACK, LONGEST_MATCH, MATCH_LENGTHS

_REACH = 4096  # tokens on each side of the expected place, in which it looks for its place again
_CANDIDATES = 32  # likewise, of the places that the answer's last token has
_SURE_TOKENS = 4  # that must match for it to move its place
_PATIENT_ROUNDS, _LOST_PERIOD = 16, 4  # after so many with no sure match, it looks only so often


class Prediction:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = np.array([-1] * LONGEST_MATCH + tokens, np.int32)
        self._offset = LONGEST_MATCH  # of its tokens from the answer's, at the last sure match
        self._rounds_lost = 0  # since then

    def after(self, answer: Tokens) -> tuple[int, Tokens] | None:
        """The level of the longest match with the answer's end, and what follows that match.

        Of equal matches it takes the one nearest to where the answer would be with no edit, so it
        keeps its place among lines that repeat.
        """
        self._rounds_lost += 1
        if self._rounds_lost > _PATIENT_ROUNDS and self._rounds_lost % _LOST_PERIOD:
            return None
        if not len(recent := answer[: -LONGEST_MATCH - 1 : -1]):
            return None
        expected = min(len(answer) + self._offset, len(self._tokens))
        first = max(expected - _REACH, 0)
        ends = first + 1 + (self._tokens[:-1][first : expected + _REACH] == recent[0]).nonzero()[0]
        nearest = int(ends.searchsorted(expected))
        if not len(ends := ends[max(nearest - _CANDIDATES, 0) : nearest + _CANDIDATES]):
            return None
        is_same = self._tokens[ends[:, None] - BACK[: len(recent)]] == recent
        lengths = np.logical_and.accumulate(is_same, axis=1).sum(axis=1)
        best = (lengths * 2 * _REACH - np.abs(ends - expected)).argmax()
        if lengths[best] >= _SURE_TOKENS:
            self._offset, self._rounds_lost = int(ends[best]) - len(answer), 0
        level = int(MATCH_LENGTHS.searchsorted(lengths[best], "right")) - 1
        return level, self._tokens[ends[best] :][: len(AHEAD)]
