"""What a decoder asks of a backend."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spectre_ray.kernels.batch import Batch

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Array: TypeAlias = Any
"""Storage in a backend's own layout. Callers only hold it, hand it back and add activations."""

Floats: TypeAlias = NDArray[np.float32]


class KernelCacheError(Exception):
    """Compiled kernels cannot be saved. The message names the folder and the way out."""


class Quantization(StrEnum):
    """How weights are rounded as they load."""

    NONE = "none"
    INT8 = "int8"  # with a scale for each output, and widened in use
    W8A8 = "w8a8"  # these two have a scale for every 32 weights, and meet int8 activations
    W4A8 = "w4a8"

    @property
    def needs_cpu(self) -> bool:
        return self in (Quantization.W8A8, Quantization.W4A8)

    @property
    def of_tables(self) -> "Quantization":
        """An error in the embedding or the output layer is not evened out by any other."""
        return Quantization.W8A8 if self is Quantization.W4A8 else self

    def keeps(self, bits: int) -> bool:
        """Whether a CPU keeps a checkpoint's own steps. If not, it rounds them to fewer bits."""
        return self is not Quantization.W4A8 or bits == 4

    def itemsize(self, unrounded: int) -> float:
        """The bytes of a weight."""
        return {"int8": 1, "w8a8": 34 / 32, "w4a8": 18 / 32}.get(self, unrounded)


EXACT = Quantization.NONE
FP8_GROUP = 128


class Fp8(NamedTuple):
    """An [outputs, inputs] weight in its checkpoint's e4m3, for a backend that `has_fp8`."""

    values: "Tensor"
    scales: "Tensor"  # fp32 [outputs, groups]: one for an output, or for each `FP8_GROUP` inputs


class Fp8Scheme(NamedTuple):
    is_grouped: bool
    rounds_activations: (
        bool  # to FP8, as its makers meant; otherwise the weights are widened in use
    )


class Quantized(NamedTuple):
    """An [outputs, inputs] weight as a 4-bit or 8-bit checkpoint has it: (step − zero) · scale."""

    steps: "Tensor"  # uint8, below 2 ** bits
    zeros: "Tensor"  # uint8 [outputs, groups]
    scales: "Tensor"  # [outputs, groups], in the checkpoint's dtype
    groups: "Tensor"  # int64, of each input
    bits: int


Weight: TypeAlias = "Tensor | Fp8 | Quantized"


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Array
    eps: float


@dataclass(frozen=True, slots=True)
class Heads:
    """What happens to projected queries, keys and values, in this order."""

    count: int  # of queries
    bias: Array | None = None
    norm: Norm | None = None  # [2, head_dim]: for each query head, and for each key head
    rope: Array | None = None  # [positions, 2, head_dim / 2]: cosines, then sines
    window: int = 0  # the tokens that one can see, itself among them; 0 is all


class LowRank(NamedTuple):
    """What each adapter adds to some columns of a product: x · aᵀ · b."""

    a: Array  # [LoRA slots, rank, inputs], from `factors`
    b: Array  # [LoRA slots, rank, columns]
    ranks: NDArray[np.int32]  # by LoRA slot. The rows past a rank are zeros.
    inputs: int
    columns: range


Adapters: TypeAlias = tuple[tuple[LowRank, ...], tuple[LowRank, ...]]
"""For a block's first product, and for its second."""


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: Array  # the query, key and value projections, stacked
    heads: Heads
    output: Array
    adapters: Adapters = ((), ())


@dataclass(frozen=True, slots=True)
class Mlp:
    norm: Norm
    gate_up: Array  # the gate and up projections, stacked
    down: Array
    adapters: Adapters = ((), ())


@dataclass(frozen=True, slots=True)
class Experts:
    """MLPs, of which a router chooses `top_k` for each token."""

    norm: Norm
    router: Array
    gate_up: Array  # from `matrices`
    down: Array
    top_k: int
    rescales: bool  # the chosen experts' shares, to a sum of 1


@dataclass(frozen=True, slots=True)
class LayerCache:
    keys: Array
    values: Array


class Kernels(Protocol):
    """A backend. `attention`, `mlp` and `experts` return what to add to the residual stream `x`."""

    device: "torch.device"
    dtype: "torch.dtype"  # of activations and KV
    has_fp8: bool

    def matrix(self, weight: Weight, quantization: Quantization = EXACT) -> Array:
        """Stores an [outputs, inputs] weight."""

    def matrices(
        self, weights: Iterable[Weight], count: int, quantization: Quantization = EXACT
    ) -> Array:
        """Stores `count` weights of one shape."""

    def constant(self, values: "Tensor") -> Array:
        """Stores a small tensor as fp32."""

    def factors(self, lora_slots: int, rank: int, width: int) -> Array:
        """Zeros of at least that shape, for a `LowRank`."""

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache: ...

    def stage(self, batch: Batch) -> Batch:
        """Puts a batch where the methods below can read it, unless it is there."""

    def lora_mapping(self, batch: Batch, lora_slots: int) -> Array | None:
        """Which tokens have which adapter, once for all layers. It may be None if none has any."""

    def embed(self, table: Array, tokens: Array) -> Array:
        """Returns [tokens, hidden]."""

    def attention(
        self,
        x: Array,
        layer: Attention,
        cache: LayerCache,
        batch: Batch,
        lora_mapping: Array | None = None,
    ) -> Array:
        """Also writes the batch's keys and values to `cache`."""

    def mlp(self, x: Array, layer: Mlp, lora_mapping: Array | None = None) -> Array: ...

    def experts(self, x: Array, layer: Experts) -> Array: ...

    def logits(self, x: Array, rows: Array, norm: Norm, head: Array, outputs: int) -> Array:
        """Scores the token that follows each of `rows`, as [rows, outputs]."""

    # The two costly steps by themselves, for a model whose other steps are torch's.

    def project(self, x: "Tensor", weight: Array, outputs: int) -> "Tensor": ...

    def attend(self, qkv: "Tensor", heads: Heads, cache: LayerCache, batch: Batch) -> "Tensor":
        """`attention` between its two projections."""
