"""The `Kernels` interface over the compiled blocks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch, Ints
from spectre_ray.kernels.cpu.amx import BLOCK, pack_tiled, unpack_tiled
from spectre_ray.kernels.cpu.attention import KEY_PANELS, Layout, Recipe
from spectre_ray.kernels.cpu.blocks import (
    attention_block,
    experts_block,
    gate,
    heads_block,
    mlp_block,
    norm_and_project,
    normalise,
)
from spectre_ray.kernels.cpu.integer_matmul import pack_grouped, unpack_grouped
from spectre_ray.kernels.cpu.integer_tile import GROUP
from spectre_ray.kernels.cpu.low_rank import RANKS_AT_ONCE, add_low_rank, tasks_for
from spectre_ray.kernels.cpu.matmul import PANEL, Matrix, inputs_of, matmul
from spectre_ray.kernels.cpu.packing import (
    Allocator,
    Arena,
    lazy_zeros,
    pack,
    pack_int8,
    unpack_rows,
)
from spectre_ray.kernels.cpu.quantized_matmul import (
    QuantizedPanels,
    pack_quantized,
    stack_quantized,
    unpack_quantized,
)
from spectre_ray.kernels.cpu.simd import LANES
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.interface import (
    EXACT,
    Attention,
    Experts,
    Floats,
    Heads,
    LayerCache,
    LowRank,
    Mlp,
    Norm,
    Quantization,
    Quantized,
    Weight,
)
from spectre_ray.kernels.isa import HOST, Dot
from spectre_ray.kernels.rounding import dequantize

# An empty array in place of None, so that one compiled block serves every family.
_NO_BIAS, _NO_NORM, _NO_ROPE = (np.empty((0,) * rank, np.float32) for rank in (1, 2, 3))
_UNPACKERS: dict[int, Callable[..., Floats]] = {3: unpack_rows, 4: unpack_grouped, 5: unpack_tiled}
"""By the number of the panels' axes."""

DRAFTING = Quantization.INT8 if HOST.dot is Dot.PORTABLE else Quantization.W8A8
"""Of a drafter's int8 copy: the faster of the two on this processor."""


class CpuKernels:
    device, dtype, has_fp8 = torch.device("cpu"), torch.float32, False

    def __init__(self, threads: int = 1) -> None:
        self._pool = ThreadPool(threads)
        self._arena = Arena()

    def matrix(self, weight: Weight, quantization: Quantization = EXACT) -> Matrix:
        return _pack(weight, quantization, self._arena.take)

    def matrices(
        self, weights: Iterable[Weight], count: int, quantization: Quantization = EXACT
    ) -> Matrix:
        packed: Iterator[Any] = (_pack(weight, quantization, np.empty) for weight in weights)
        if isinstance(first := next(packed), QuantizedPanels):
            return stack_quantized([first, *packed], self._arena.take)
        stack = self._arena.take((count, *first.shape), first.dtype)
        for index, panels in enumerate(chain([first], packed)):
            stack[index] = panels
        return stack

    def constant(self, values: Tensor) -> Floats:
        return np.array(values.float().numpy(), order="C")

    def factors(self, lora_slots: int, rank: int, width: int) -> Floats:
        return lazy_zeros((lora_slots, rank + -rank % RANKS_AT_ONCE, width + -width % LANES))

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache:
        value_panels = -(-head_dim // PANEL)
        return LayerCache(
            keys=lazy_zeros((kv_heads, blocks * KEY_PANELS, head_dim, PANEL)),
            values=lazy_zeros((kv_heads, blocks * value_panels, BLOCK_TOKENS, PANEL)),
        )

    def stage(self, batch: Batch) -> Batch:
        return batch

    def embed(self, table: Matrix, tokens: Ints) -> Floats:
        if isinstance(table, QuantizedPanels):
            return unpack_quantized(table, tokens)
        return _UNPACKERS[table.ndim](table, tokens)

    def lora_mapping(self, batch: Batch, lora_slots: int) -> Ints | None:
        return tasks_for(batch.adapters) if batch.adapters.any() else None

    def attention(
        self,
        x: Floats,
        layer: Attention,
        cache: LayerCache,
        batch: Batch,
        lora_mapping: Ints | None = None,
    ) -> Floats:
        if lora_mapping is not None:
            (first, second), norm, kv = layer.adapters, layer.norm, (cache.keys, cache.values)
            qkv = self._adapted(normalise(x, norm.weight, norm.eps), layer.qkv, first, lora_mapping)
            mixed = heads_block(qkv, _recipe(layer.heads), kv, _layout(batch), self._pool.board)
            return self._adapted(mixed, layer.output, second, lora_mapping)[:, : x.shape[1]]
        return attention_block(
            x,
            layer.norm.weight,
            layer.norm.eps,
            layer.qkv,
            layer.output,
            _recipe(layer.heads),
            (cache.keys, cache.values),
            _layout(batch),
            self._pool.board,
        )

    def mlp(self, x: Floats, layer: Mlp, lora_mapping: Ints | None = None) -> Floats:
        (first, second), norm, down = layer.adapters, layer.norm, layer.down
        if lora_mapping is None:
            return mlp_block(x, norm.weight, norm.eps, layer.gate_up, down, self._pool.board)
        gate_up = self._adapted(
            normalise(x, norm.weight, norm.eps), layer.gate_up, first, lora_mapping
        )
        hidden = gate(gate_up, inputs_of(down))
        return self._adapted(hidden, down, second, lora_mapping)[:, : x.shape[1]]

    def experts(self, x: Floats, layer: Experts) -> Floats:
        down = layer.down
        return experts_block(
            x,
            layer.norm.weight,
            layer.norm.eps,
            layer.router,
            layer.gate_up,
            down,
            len(down.steps if isinstance(down, QuantizedPanels) else down),
            layer.top_k,
            layer.rescales,
            self._pool.board,
        )

    def logits(self, x: Floats, rows: Ints, norm: Norm, head: Matrix, outputs: int) -> Floats:
        return norm_and_project(x[rows], norm.weight, norm.eps, head, self._pool.board)[:, :outputs]

    def project(self, x: Tensor, weight: Matrix, outputs: int) -> Tensor:
        product = matmul(x.contiguous().numpy(), weight, self._pool.board)
        return torch.from_numpy(product)[:, :outputs].contiguous()

    def attend(self, qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch) -> Tensor:
        kv, board = (cache.keys, cache.values), self._pool.board
        mixed = heads_block(self.constant(qkv), _recipe(heads), kv, _layout(batch), board)
        return torch.from_numpy(mixed)[:, : heads.count * cache.keys.shape[2]]

    def _adapted(
        self, x: Floats, weight: Matrix, adapters: Iterable[LowRank], tasks: Ints
    ) -> Floats:
        product = matmul(x, weight, self._pool.board)
        for a, b, ranks, inputs, columns in adapters:
            sizes = inputs, columns.start, len(columns)
            add_low_rank(x, (a, b, ranks), sizes, tasks, product, self._pool.board)
        return product


def _pack(weight: Weight, quantization: Quantization, allocate: Allocator) -> Matrix:
    """Inputs that do not make whole groups get `int8`."""
    if isinstance(weight, Quantized):
        if quantization.keeps(weight.bits):
            return pack_quantized(weight, allocate, rounds_rows=quantization.needs_cpu)
        weight = dequantize(weight)
    assert isinstance(weight, Tensor)
    if quantization.needs_cpu and not weight.shape[1] % GROUP:
        return pack_grouped(weight, allocate, 4 if quantization is Quantization.W4A8 else 8)
    if quantization is not EXACT:
        return pack_int8(weight, allocate)
    fits_amx = HOST.has_amx and weight.dtype == torch.bfloat16 and not weight.shape[1] % BLOCK
    return (pack_tiled if fits_amx else pack)(weight, allocate)


def _recipe(heads: Heads) -> Recipe:
    norm, eps = (heads.norm.weight, heads.norm.eps) if heads.norm else (_NO_NORM, 0.0)
    bias = _NO_BIAS if heads.bias is None else heads.bias
    return (
        heads.count,
        bias,
        norm,
        eps,
        _NO_ROPE if heads.rope is None else heads.rope,
        heads.window,
    )


def _layout(batch: Batch) -> Layout:
    return batch.positions, batch.slots, batch.starts, batch.block_tables
