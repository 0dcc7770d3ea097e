"""Operations on one token at a time: the norm, the gate, and all that is done to a head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.interface import Heads, LayerCache, Norm

_GATE_BLOCK = 1024
_HEADS_AT_ONCE = 8


@triton.jit
def _normalise(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: int, eps: float, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / width + eps)
    tl.store(out + offsets, values * scale * tl.load(weight + columns, inside), inside)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 512, 1), 16)
    _normalise[(len(x),)](x, norm.weight, out, x.shape[1], norm.eps, block, num_warps=warps)
    return out


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = gate_up + row * 2 * width + columns, columns < width
    gates = tl.load(source, inside, other=0.0).to(tl.float32)
    up = tl.load(source + width, inside, other=0.0).to(tl.float32)
    tl.store(out + row * width + columns, gates * tl.sigmoid(gates) * up, inside)


def gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, _GATE_BLOCK)](gate_up, out, width, _GATE_BLOCK)
    return out


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (channel < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    offsets = head * 2 * HALF + channel
    source = qkv + token * (HEADS + 2 * KV_HEADS) * 2 * HALF + offsets
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, other=0.0).to(tl.float32)
    if bias is not None:
        low += tl.load(bias + offsets, inside, other=0.0)
        high += tl.load(bias + offsets + HALF, inside, other=0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / (2 * HALF) + eps)
        weight = norm + tl.where(is_query, 0, 2 * HALF) + channel
        low *= tl.where(is_value, 1.0, scale * tl.load(weight, inside, other=0.0))
        high *= tl.where(is_value, 1.0, scale * tl.load(weight + HALF, inside, other=0.0))
    if rope is not None:
        angles = rope + tl.load(positions + token).to(tl.int64) * 2 * HALF + channel
        cos = tl.where(is_value, 1.0, tl.load(angles, channel < HALF, other=0.0))
        sin = tl.where(is_value, 0.0, tl.load(angles + HALF, channel < HALF, other=0.0))
        low, high = low * cos - high * sin, high * cos + low * sin

    slot = tl.load(slots + token).to(tl.int64) + tl.zeros_like(head)
    cached, in_cache = inside & (slot >= 0), (slot * KV_HEADS - HEADS) * 2 * HALF + offsets
    _store_halves(queries + token * HEADS * 2 * HALF + offsets, low, high, inside & is_query, HALF)
    _store_halves(keys + in_cache, low, high, cached & ~is_query & ~is_value, HALF)
    _store_halves(values + in_cache - KV_HEADS * 2 * HALF, low, high, cached & is_value, HALF)


@triton.jit
def _store_halves(
    target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch) -> Tensor:
    kv_heads, head_dim = cache.keys.shape[1:]
    queries = qkv.new_empty(len(qkv), heads.count, head_dim)
    norm, eps = (heads.norm.weight, heads.norm.eps) if heads.norm else (None, 0.0)
    _rotate_and_cache[len(qkv), triton.cdiv(heads.count + 2 * kv_heads, _HEADS_AT_ONCE)](
        qkv, heads.bias, norm, eps, heads.rope, batch.positions, batch.slots,
        queries, cache.keys, cache.values,
        heads.count, kv_heads, head_dim // 2, _HEADS_AT_ONCE, triton.next_power_of_2(head_dim // 2),
    )  # fmt: skip
    return queries
