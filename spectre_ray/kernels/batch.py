"""The tokens of one pass, and their form as one array for a CUDA graph."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 32
"""Tokens in one block of the paged KV cache."""

Ints: TypeAlias = NDArray[np.int32]

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


class Run(NamedTuple):
    tokens: list[int]
    start: int  # tokens of its sequence that are already in the cache
    blocks: list[int]
    adapter: int = 0


class Extent(NamedTuple):
    tokens: int
    sequences: int
    blocks: int
    scored: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of a batch's fields."""
        tables = (self.sequences, self.blocks)
        return [*[(self.tokens,)] * 4, (self.sequences + 1,), (self.scored,), tables]

    @property
    def offsets(self) -> list[int]:
        """Of those fields in a flat batch, and of its end."""
        sizes = (math.prod(shape) for shape in self.shapes)
        return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


class Batch(NamedTuple):
    """A run of any length from each sequence. The fields are int32 arrays, or tensors once staged.

    Only a batch that is flattened to a larger extent has padding: empty runs, and tokens that are
    in no run and have the slot −1.
    """

    tokens: Any  # [tokens]
    positions: Any  # [tokens]
    slots: Any  # [tokens], where each one's KV goes: block · BLOCK_TOKENS + offset
    adapters: Any  # [tokens], the LoRA slot of each one's adapter; 0 is none
    starts: Any  # [sequences + 1], where each run begins in `tokens`
    scored: Any  # the tokens that the logits after are wanted for
    block_tables: Any  # [sequences, blocks]

    @classmethod
    def of(cls, runs: Sequence[Run], scored: Sequence[int] | None = None) -> "Batch":
        """By default every token is scored."""
        tokens = [token for run in runs for token in run.tokens]
        places = [(run, run.start + i) for run in runs for i in range(len(run.tokens))]
        positions = [at for _, at in places]
        slots = [
            run.blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for run, at in places
        ]
        starts = list(accumulate((len(run.tokens) for run in runs), initial=0))
        tables = np.zeros((len(runs), max(len(run.blocks) for run in runs)), np.int32)
        for table, run in zip(tables, runs, strict=True):
            table[: len(run.blocks)] = run.blocks
        fields = (
            tokens,
            positions,
            slots,
            [run.adapter for run, _ in places],
            starts,
            range(len(tokens)) if scored is None else scored,
            tables,
        )
        return cls(*(np.asarray(field, np.int32) for field in fields))

    @classmethod
    def view(cls, flat: Any, extent: Extent) -> "Batch":
        """Shares the memory of `flat`, an array or a tensor."""
        places = zip(extent.offsets, extent.shapes, strict=False)
        return cls(*(flat[at : at + math.prod(shape)].reshape(shape) for at, shape in places))

    @property
    def extent(self) -> Extent:
        sequences, blocks = self.block_tables.shape
        return Extent(len(self.tokens), sequences, blocks, len(self.scored))

    def part(self, runs: NDArray[np.intp]) -> tuple[NDArray[np.intp], "Batch"]:
        """The indices of those runs' tokens, and a batch of them in which none is scored."""
        counts = np.diff(self.starts)[runs]
        starts = np.append(0, counts.cumsum()).astype(np.int32)
        tokens = (self.starts[runs] - starts[:-1]).repeat(counts) + np.arange(starts[-1])
        by_token = (field[tokens] for field in self[:4])
        return tokens, Batch._make([*by_token, starts, self.scored[:0], self.block_tables[runs]])

    def flatten(self, extent: Extent) -> Ints:
        """`extent` is at least the batch's own."""
        flat = np.zeros(extent.offsets[-1], np.int32)
        padded = Batch.view(flat, extent)
        padded.slots[:], padded.starts[:] = -1, len(self.tokens)
        for field, values in zip(padded, self, strict=True):
            field[tuple(map(slice, values.shape))] = values
        return flat
