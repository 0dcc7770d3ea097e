"""What the sources of copied drafts share: how a text's end is hashed, and what a match yields."""

from typing import NamedTuple

import numpy as np

from spectre_ray.engine.slots import COLUMNS, MAX_RUN, Ints, Mask, Tokens

MATCH_LENGTHS = np.array([1, 2, 3, 4, 6, 10, 20])
"""A match's level is the index of the longest of these that it reaches."""

LONGEST_MATCH = int(MATCH_LENGTHS[-1])
BACK = np.arange(1, LONGEST_MATCH + 1)
AHEAD = COLUMNS[: MAX_RUN - 1]  # a copy's tokens, which with the bonus fill a round
INDEXED_AT_ONCE = 4096  # tokens, which takes about two milliseconds

_WEIGHTS = np.random.default_rng(0).integers(-(2**63), 2**63, LONGEST_MATCH) | 1


class Matches(NamedTuple):
    """For some of the rows that were asked about."""

    found: Ints  # which of them
    levels: Ints
    tokens: Tokens  # [found, AHEAD], that followed the match
    counts: Ints


def hashes_of(recent: Tokens) -> Ints:
    """[rows, MATCH_LENGTHS], from each row's last tokens, the newest first."""
    hashes: Ints = ((recent + 1) * _WEIGHTS).cumsum(axis=1)[:, MATCH_LENGTHS - 1]
    return hashes


def longest(matches: Mask) -> tuple[Ints, Ints]:
    """The rows of [rows, lengths] that have any match, and the last column in which each does."""
    found = np.flatnonzero(matches.any(axis=1))
    return found, matches.shape[1] - 1 - matches[found, ::-1].argmax(axis=1)
