"""Drafts from what the model lately wrote for the same API key and cache salt."""

import hashlib

import numpy as np

from spectre_ray.engine.slots import Ints, Tokens
from spectre_ray.speculation.ngrams import AHEAD, BACK, LONGEST_MATCH, Matches, hashes_of, longest

_LEAST_LEVEL = 1  # a single token has occurred somewhere, and says next to nothing
_PLACE_BITS = 40
_BUCKETS_A_TOKEN = 12


def scope_of(cache_salt: bytes) -> int:
    """Never 0."""
    return int.from_bytes(hashlib.sha256(cache_salt).digest()[:8], signed=True) | 1


class EarlierAnswers:
    """A ring of tokens, each with its scope, and a hash table of their n-grams.

    An entry is a hash's high bits, and the count of tokens written when that n-gram last ended.
    A token is offered only to its own scope, whatever the hashes say.
    """

    def __init__(self, size: int) -> None:
        self._tokens, self._scopes = np.zeros(size, np.int32), np.zeros(size, np.int64)
        self._table = np.full(_BUCKETS_A_TOKEN * size, 0)  # takes its memory now, not in rounds
        self._written = 0

    def add(self, scope: int, prompt: Tokens, answer: Tokens) -> None:
        """The prompt's end finds the answer's start, and is not kept itself."""
        size = len(self._tokens)
        answer, before = answer[: size - 1], prompt[-LONGEST_MATCH:]
        places = self._written + np.arange(len(answer) + 1)
        self._tokens[places[:-1] % size], self._scopes[places % size] = answer, scope
        self._scopes[places[-1] % size] = 0  # so that no copy runs on into the next answer
        self._written += len(places)

        text, ends = np.concatenate([before, answer]), len(before) + np.arange(len(answer))
        hashes = hashes_of(text[np.maximum(ends[:, None] - BACK, 0)])
        checks, buckets = self._locate(hashes, np.array([scope]))
        self._table[buckets] = checks << _PLACE_BITS | places[:-1, None]

    def find(self, hashes: Ints, scopes: Ints) -> Matches | None:
        if not self._written:
            return None
        size, (checks, buckets) = len(self._tokens), self._locate(hashes, scopes)
        entries = self._table[buckets]
        places = entries & ((1 << _PLACE_BITS) - 1)
        is_kept = (places >= self._written - size) & (
            self._scopes[places % size] == scopes[:, None]
        )
        found, columns = longest((entries >> _PLACE_BITS == checks) & is_kept)
        if not len(found):
            return None
        following = (places[found, columns, None] + AHEAD) % size
        is_own = np.logical_and.accumulate(self._scopes[following] == scopes[found, None], axis=1)
        tokens = self._tokens[following] * is_own
        return Matches(found, columns + _LEAST_LEVEL, tokens, is_own.sum(axis=1))

    def _locate(self, hashes: Ints, scopes: Ints) -> tuple[Ints, Ints]:
        """Each n-gram's check bits and bucket."""
        scoped = (hashes[:, _LEAST_LEVEL:] + scopes[:, None]) * scopes[:, None]
        return scoped >> _PLACE_BITS, (scoped >> 8 & 0xFFFFFFFF) % len(self._table)
