"""The sequences of a batch, as arrays indexed by slot.

A sequence holds its slot from admission to departure. Only those two touch Python objects, and a
round reads and writes whole columns.
"""

from typing import Any, TypeAlias

import numpy as np

from spectre_ray.engine.request import Sampling
from spectre_ray.kernels.batch import BLOCK_TOKENS

Ints: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Tokens: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]
Grades: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Reals: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]
Mask: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]

MAX_REQUESTS = 512
"""That one replica runs at once."""

MAX_SESSIONS = 512
"""That one drafter holds, for all its targets."""

MAX_RUN = 32
"""The most tokens that one row can be drafted, or can gain, in a round."""

COLUMNS = np.arange(MAX_RUN + 1)


def blocks_for(tokens: Any) -> Any:
    """For a count, or an array of them."""
    return (tokens + (BLOCK_TOKENS - 1)) // BLOCK_TOKENS


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Every `range(start, start + count)`, one after another."""
    ends = counts.cumsum()
    flat: Ints = (starts + counts - ends).repeat(counts)
    flat += np.arange(len(flat))
    return flat


class Slots:
    """Requests have the first `requests` slots, and a drafter's sessions the rest."""

    def __init__(self, requests: int, window: int) -> None:
        count, width = requests + MAX_SESSIONS, window + MAX_RUN + 1
        self.requests = requests
        # Zeros take memory only once they are written.
        self.tokens = np.zeros((count, width), np.int32)  # a draft lies just past the length
        self.blocks = np.zeros((count, blocks_for(width)), np.int32)
        self.block_count = np.zeros(count, np.int64)
        self.length = np.zeros(count, np.int64)  # 0 in a free slot
        self.computed = np.zeros(count, np.int64)  # tokens with KV; lowering it rejects a draft
        self.skipped = np.zeros(count, np.int64)  # of the target's tokens, by compression
        self.serial = np.zeros(count, np.int64)  # tells a slot's holders apart; 0 in a free one
        self.adapter = np.zeros(count, np.int32)  # a request's LoRA slot; 0 is none
        self.sampling = [Sampling()] * count
        self.logprobs: list[int | None] = [None] * count  # alternatives to report
        self.proposes = np.zeros(count, np.bool_)  # a draft comes with its distribution
        self._flat = self.tokens.reshape(-1)
        self._origin = np.arange(count) * width
        self._admissions = 0

    def occupy(
        self,
        slot: int,
        tokens: list[int] | Tokens,
        sampling: Sampling,
        *,
        logprobs: int | None = None,
        skipped: int = 0,
        proposes: bool = False,
    ) -> None:
        self._admissions += 1
        self.tokens[slot, : len(tokens)] = tokens
        self.length[slot], self.serial[slot] = len(tokens), self._admissions
        self.sampling[slot], self.logprobs[slot] = sampling, logprobs
        self.skipped[slot], self.proposes[slot] = skipped, proposes

    def vacate(self, slot: int) -> None:
        self.length[slot] = self.computed[slot] = self.serial[slot] = 0

    def read(self, slots: Ints, starts: Ints, counts: Ints) -> Tokens:
        """A run of tokens from each slot, one after another."""
        return self._flat[ranges(self._origin[slots] + starts, counts)]

    def read_table(self, slots: Ints, starts: Ints, width: int) -> Tokens:
        """As [slots, width]. Where a row runs off its sequence, it means nothing."""
        return self._flat[(self._origin[slots] + starts)[:, None] + COLUMNS[:width]]

    def write_ahead(self, slots: Ints, tokens: Tokens) -> None:
        """Puts a row of [slots, width] just past each sequence, without lengthening it."""
        ends = self._origin[slots] + self.length[slots]
        self._flat[ends[:, None] + COLUMNS[: tokens.shape[1]]] = tokens

    def rewrite(self, slots: Ints, starts: Ints, counts: Ints, tokens: Tokens) -> None:
        """Replaces each sequence's end with a run, keeping its KV up to the first difference."""
        places = ranges(self._origin[slots] + starts, counts)
        changed = places[self._flat[places] != tokens]
        self._flat[places] = tokens
        self.length[slots] = ends = starts + counts
        self.computed[slots] = np.minimum(self.computed[slots], ends - 1)
        np.minimum.at(self.computed, *np.divmod(changed, self.tokens.shape[1]))
