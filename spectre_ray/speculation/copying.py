"""Drafts from a request's own text: what followed the last time that it ended as it does now."""

import numpy as np

from spectre_ray.controller.policy import MAX_DRAFT
from spectre_ray.controller.rounds import Draft
from spectre_ray.engine.slots import COLUMNS, Ints, Slots, ranges

MATCH_LENGTHS = np.array([1, 2, 3, 4, 6, 10, 20])
"""A copied token's grade is the index of the longest of these that matched before it."""

_BACK = np.arange(1, MATCH_LENGTHS[-1] + 1)
_WEIGHTS = np.random.default_rng(0).integers(-(2**63), 2**63, len(_BACK)) | 1
_GRADES = MATCH_LENGTHS.searchsorted(MATCH_LENGTHS[:, None] + COLUMNS[:MAX_DRAFT], "right") - 1
_POSITION_BITS = 24
_MOST_BUCKETS = 1 << 16
_INDEXED_AT_ONCE = 4096  # tokens, which takes about two milliseconds


class Copier:
    """Each request has a hash table of its n-grams. An entry is a hash's high bits and the place
    where that n-gram last ended, and a newer one takes its bucket."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        buckets = min(_MOST_BUCKETS, 8 << slots.tokens.shape[1].bit_length())
        self._tables = np.zeros((slots.requests, buckets), np.int64)
        self._indexed = np.zeros(slots.requests, np.int64)
        self._serial = np.zeros(slots.requests, np.int64)  # of the request that a table is for

    def index(self, rows: Ints) -> None:
        """Takes in the tokens that these requests have gained, or the next part of them."""
        slots = self._slots
        new = rows[self._serial[rows] != slots.serial[rows]]
        self._tables[new], self._indexed[new], self._serial[new] = 0, 0, slots.serial[new]
        behind = slots.length[rows] - 1 - self._indexed[rows]
        share = _INDEXED_AT_ONCE // max(1, int(np.count_nonzero(behind > len(COLUMNS))))
        counts = np.minimum(behind, max(share, len(COLUMNS)))
        owners, ends = rows.repeat(counts), ranges(self._indexed[rows] + 1, counts)
        hashes, buckets = self._hash(owners, ends)
        entries = hashes >> _POSITION_BITS << _POSITION_BITS | ends[:, None]
        self._tables[owners[:, None], buckets] = entries
        self._indexed[rows] += counts

    def propose(self, rows: Ints) -> Draft | None:
        """A table that is still another request's is never read."""
        rows = rows[self._serial[rows] == self._slots.serial[rows]]
        length = self._slots.length[rows]
        hashes, buckets = self._hash(rows, length)
        entries = self._tables[rows[:, None], buckets]
        matches = (entries ^ hashes) >> _POSITION_BITS == 0
        if not len(found := matches.any(axis=1).nonzero()[0]):
            return None
        longest = len(MATCH_LENGTHS) - 1 - matches[found, ::-1].argmax(axis=1)
        rows, source = rows[found], entries[found, longest, None] & ((1 << _POSITION_BITS) - 1)
        places = source + COLUMNS[:MAX_DRAFT] % (length[found, None] - source)  # a loop goes on
        tokens = self._slots.tokens[rows[:, None], places]
        return Draft(rows, tokens, np.full_like(rows, MAX_DRAFT), _GRADES[longest].astype(np.uint8))

    def _hash(self, rows: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Of the n-grams that end just before `ends`, and their buckets: [rows, lengths]."""
        recent = self._slots.tokens[rows[:, None], np.maximum(ends[:, None] - _BACK, 0)]
        hashes = ((recent + 1) * _WEIGHTS).cumsum(axis=1)[:, MATCH_LENGTHS - 1]
        return hashes, hashes >> 48 & (self._tables.shape[1] - 1)
