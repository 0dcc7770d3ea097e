"""What a decoder asks of a backend."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # the gateway reads BLOCK_TOKENS, and should not pay for torch
    from torch import Tensor

BLOCK_TOKENS = 32
"""Tokens in one block of the paged KV cache."""

Array: TypeAlias = Any
"""Storage in a backend's own layout. Callers only hold it, hand it back and add activations."""

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one pass: a run of any length from each sequence, with no padding."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    starts: Ints  # [sequences + 1], where each run begins in `tokens`
    block_tables: Ints  # [sequences, blocks]


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Array
    eps: float


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: Array  # the query, key and value projections, stacked
    output: Array
    rope: Array  # [positions, 2, head_dim / 2]: cosines, then sines
    heads: int


@dataclass(frozen=True, slots=True)
class Mlp:
    norm: Norm
    gate_up: Array  # the gate and up projections, stacked
    down: Array


@dataclass(frozen=True, slots=True)
class LayerCache:
    keys: Array
    values: Array


class Kernels(Protocol):
    """A backend. Activations and KV are fp32.

    `attention` and `mlp` return what to add to the residual stream `x` ([tokens, hidden]).
    """

    def matrix(self, weight: "Tensor", int8: bool = False) -> Array:
        """Stores an [outputs, inputs] weight, exactly or as `rounding.to_int8` rounds it."""

    def constant(self, values: "Tensor") -> Array:
        """Stores a small tensor as fp32."""

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache: ...

    def embed(self, table: Array, batch: Batch) -> Array: ...

    def attention(self, x: Array, layer: Attention, cache: LayerCache, batch: Batch) -> Array:
        """Also writes the batch's keys and values to `cache`."""

    def mlp(self, x: Array, layer: Mlp) -> Array: ...

    def logits(self, x: Array, rows: Ints, norm: Norm, head: Array, vocab_size: int) -> Floats:
        """Scores the token that follows each of `rows`, as [rows, vocab_size] on the host."""
