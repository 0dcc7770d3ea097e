"""Drafts by copying: what followed the last time that a text ended as the request's does now.

The text is the request's own, an earlier answer, or its prediction. The longest match wins.
"""

import numpy as np

from spectre_ray.controller.acceptance import CopiedFrom
from spectre_ray.controller.rounds import Copy, Draft
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.slots import COLUMNS, Ints, Slots, ranges
from spectre_ray.speculation.earlier_answers import EarlierAnswers, scope_of
from spectre_ray.speculation.ngrams import (
    AHEAD,
    BACK,
    INDEXED_AT_ONCE,
    MATCH_LENGTHS,
    Matches,
    hashes_of,
    longest,
)
from spectre_ray.speculation.prediction import Prediction

_LEVELS = MATCH_LENGTHS.searchsorted(MATCH_LENGTHS[:, None] + AHEAD, "right").astype(np.uint8) - 1
_POSITION_BITS = 24
_MOST_BUCKETS = 1 << 16


class Copier:
    """A copied token's grade is the level of the match before it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots, self._own = engine, engine.slots, OwnText(engine.slots)
        self._earlier = EarlierAnswers(engine.limits.remembered_tokens)
        self._predictions: dict[int, Prediction] = {}  # by slot
        self._scopes = np.zeros(engine.slots.requests, np.int64)
        self._serial = np.zeros(engine.slots.requests, np.int64)  # of the requests that it knows

    def index(self, rows: Ints) -> None:
        """Takes in what these requests have gained and others have ended with, or the next part."""
        new = rows[self._serial[rows] != self._slots.serial[rows]]
        self.forget(new)
        for slot in new.tolist():
            request = self._engine.scheduler.running[slot].request
            self._scopes[slot] = scope_of(request.cache_salt)
            if request.prediction:
                self._predictions[slot] = Prediction(request.prediction)
        self._serial[new] = self._slots.serial[new]
        self._own.index(rows, new)

        answers, budget = self._engine.answers, INDEXED_AT_ONCE
        while answers and budget > 0:
            cache_salt, prompt, answer = answers.popleft()
            self._earlier.add(scope_of(cache_salt), prompt, answer)
            budget -= max(len(answer), INDEXED_AT_ONCE // 32)

    def forget(self, rows: Ints) -> None:
        """Their requests have left."""
        for slot in self._predictions.keys() & rows.tolist():
            del self._predictions[slot]

    def propose(self, rows: Ints) -> Copy:
        """What it holds for a slot's last request is never read."""
        rows = rows[self._serial[rows] == self._slots.serial[rows]]
        hashes = self._own.hashes(rows, self._slots.length[rows])
        offers = (  # an earlier one wins a tie
            (CopiedFrom.PREDICTION, self._predict(rows) if self._predictions else None),
            (CopiedFrom.OWN_TEXT, self._own.find(rows, hashes)),
            (CopiedFrom.EARLIER_ANSWER, self._earlier.find(hashes, self._scopes[rows])),
        )
        matches, copy = {text: offer for text, offer in offers if offer}, {}
        best = np.full(len(rows), -1)
        for found, levels, _, _ in matches.values():
            best[found] = np.maximum(best[found], levels)
        for text, (found, levels, tokens, counts) in matches.items():
            if (wins := levels == best[found]).any():
                best[found[wins]] = -1
                copy[text] = Draft(
                    rows[found[wins]], tokens[wins], counts[wins], _LEVELS[levels[wins]]
                )
        return copy

    def _predict(self, rows: Ints) -> Matches | None:
        slots, offers = self._slots, []
        for index, slot in enumerate(rows.tolist()):
            if prediction := self._predictions.get(slot):
                answer = slots.tokens[slot, slots.sampling[slot].answer_start : slots.length[slot]]
                if after := prediction.after(answer):
                    offers.append((index, after[0], np.resize(after[1], len(AHEAD)), len(after[1])))
        return Matches(*map(np.array, zip(*offers, strict=True))) if offers else None


class OwnText:
    """Each request has a hash table of its n-grams. An entry is a hash's high bits and the place
    where that n-gram last ended, and a newer one takes its bucket."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        buckets = min(_MOST_BUCKETS, 8 << slots.tokens.shape[1].bit_length())
        self._tables = np.zeros((slots.requests, buckets), np.int64)
        self._indexed = np.zeros(slots.requests, np.int64)

    def index(self, rows: Ints, new: Ints) -> None:
        """`new` are those of the rows that have another request than before."""
        self._tables[new], self._indexed[new] = 0, 0
        behind = self._slots.length[rows] - 1 - self._indexed[rows]
        share = INDEXED_AT_ONCE // max(1, int(np.count_nonzero(behind > len(COLUMNS))))
        counts = np.minimum(behind, max(share, len(COLUMNS)))
        owners, ends = rows.repeat(counts), ranges(self._indexed[rows] + 1, counts)
        hashes = self.hashes(owners, ends)
        entries = hashes >> _POSITION_BITS << _POSITION_BITS | ends[:, None]
        self._tables[owners[:, None], self._buckets(hashes)] = entries
        self._indexed[rows] += counts

    def find(self, rows: Ints, hashes: Ints) -> Matches | None:
        entries = self._tables[rows[:, None], self._buckets(hashes)]
        found, levels = longest((entries ^ hashes) >> _POSITION_BITS == 0)
        if not len(found):
            return None
        rows, source = rows[found, None], entries[found, levels, None] & ((1 << _POSITION_BITS) - 1)
        places = source + AHEAD % (self._slots.length[rows] - source)  # a loop goes on
        return Matches(
            found, levels, self._slots.tokens[rows, places], np.full_like(found, len(AHEAD))
        )

    def hashes(self, rows: Ints, ends: Ints) -> Ints:
        """Of the n-grams that end just before `ends`."""
        return hashes_of(self._slots.tokens[rows[:, None], np.maximum(ends[:, None] - BACK, 0)])

    def _buckets(self, hashes: Ints) -> Ints:
        buckets: Ints = hashes >> 48 & (self._tables.shape[1] - 1)
        return buckets
