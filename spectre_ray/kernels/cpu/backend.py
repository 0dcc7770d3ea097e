"""The `Kernels` interface over the compiled blocks."""

import numpy as np
from torch import Tensor

from spectre_ray.kernels.cpu.attention import KEY_PANELS
from spectre_ray.kernels.cpu.blocks import attention_block, mlp_block, norm_and_project
from spectre_ray.kernels.cpu.matmul import PANEL
from spectre_ray.kernels.cpu.packing import Arena, Panels, lazy_zeros, pack, pack_int8, unpack_rows
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.interface import (
    BLOCK_TOKENS,
    Attention,
    Batch,
    Floats,
    Ints,
    LayerCache,
    Mlp,
    Norm,
)


class CpuKernels:
    def __init__(self, threads: int = 1) -> None:
        self._pool = ThreadPool(threads)
        self._arena = Arena()

    def matrix(self, weight: Tensor, int8: bool = False) -> Panels:
        return (pack_int8 if int8 else pack)(weight, self._arena)

    def constant(self, values: Tensor) -> Floats:
        return np.array(values.float().numpy(), order="C")

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache:
        value_panels = -(-head_dim // PANEL)
        return LayerCache(
            keys=lazy_zeros((kv_heads, blocks * KEY_PANELS, head_dim, PANEL)),
            values=lazy_zeros((kv_heads, blocks * value_panels, BLOCK_TOKENS, PANEL)),
        )

    def embed(self, table: Panels, batch: Batch) -> Floats:
        return unpack_rows(table, batch.tokens)

    def attention(self, x: Floats, layer: Attention, cache: LayerCache, batch: Batch) -> Floats:
        return attention_block(
            x,
            layer.norm.weight,
            layer.norm.eps,
            layer.qkv,
            layer.output,
            layer.heads,
            layer.rope,
            (cache.keys, cache.values),
            (batch.positions, batch.starts, batch.block_tables),
            self._pool.board,
        )

    def mlp(self, x: Floats, layer: Mlp) -> Floats:
        norm = layer.norm
        return mlp_block(x, norm.weight, norm.eps, layer.gate_up, layer.down, self._pool.board)

    def logits(self, x: Floats, rows: Ints, norm: Norm, head: Panels, vocab_size: int) -> Floats:
        return norm_and_project(x[rows], norm.weight, norm.eps, head, self._pool.board)[
            :, :vocab_size
        ]
