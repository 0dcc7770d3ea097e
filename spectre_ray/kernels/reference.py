"""The kernels in plain torch: slow, on any device, and the yardstick for the other backends."""

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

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
from spectre_ray.kernels.rounding import to_int8


class ReferenceKernels:
    def __init__(self, device: str = "cpu") -> None:
        self._device = torch.device(device)

    def matrix(self, weight: Tensor, int8: bool = False) -> Tensor:
        if int8:
            steps, scales = to_int8(weight)
            weight = steps * scales[:, None]
        return self.constant(weight)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache:
        keys, values = torch.zeros(2, blocks, BLOCK_TOKENS, kv_heads, head_dim, device=self._device)
        return LayerCache(keys, values)

    def embed(self, table: Tensor, batch: Batch) -> Tensor:
        return table[self._index(batch.tokens)]

    def attention(self, x: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> Tensor:
        kv_heads, head_dim = cache.keys.shape[2:]
        positions = self._index(batch.positions)
        qkv = linear(_normalise(x, layer.norm), layer.qkv).view(len(x), -1, head_dim)
        # Each is [tokens, heads, head_dim].
        q, k, v = torch.split(qkv, [layer.heads, kv_heads, kv_heads], dim=1)
        q, k = _rotate(q, layer.rope[positions]), _rotate(k, layer.rope[positions])

        mixed = torch.empty_like(q)
        for sequence, table in enumerate(self._index(batch.block_tables)):
            run = slice(batch.starts[sequence], batch.starts[sequence + 1])
            context = torch.arange(int(positions[run][-1]) + 1, device=self._device)
            blocks, slots = table[context // BLOCK_TOKENS], context % BLOCK_TOKENS
            cache.keys[blocks[positions[run]], slots[positions[run]]] = k[run]
            cache.values[blocks[positions[run]], slots[positions[run]]] = v[run]
            mixed[run] = scaled_dot_product_attention(
                q[run].transpose(0, 1),
                cache.keys[blocks, slots].transpose(0, 1),
                cache.values[blocks, slots].transpose(0, 1),
                attn_mask=context <= positions[run, None],
                enable_gqa=True,
            ).transpose(0, 1)
        return linear(mixed.flatten(1), layer.output)

    def mlp(self, x: Tensor, layer: Mlp) -> Tensor:
        gate, up = linear(_normalise(x, layer.norm), layer.gate_up).chunk(2, dim=1)
        return linear(silu(gate) * up, layer.down)

    def logits(self, x: Tensor, rows: Ints, norm: Norm, head: Tensor, vocab_size: int) -> Floats:
        return linear(_normalise(x[self._index(rows)], norm), head).cpu().numpy()

    def _index(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._device, torch.long)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None, 0], rope[:, None, 1]
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
