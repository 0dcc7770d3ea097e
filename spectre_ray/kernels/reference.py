"""Each operation of the torch backend in plain torch: the yardstick for the other kernels, and
their stand-in. They compute in fp32, on any device, and some wait for it."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import Heads, LayerCache, Norm

# These bound what a stand-in takes beside a full KV pool.
_OUTPUTS_AT_ONCE = 4096
_QUERIES_AT_ONCE = 32


class Matrix(NamedTuple):
    values: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    scales: Tensor | None = None  # of each output, if the values are int8

    def rows(self, index: Tensor | int | slice) -> Tensor:
        """In fp32."""
        values = self.values[index].float()
        return values if self.scales is None else values * self.scales[index].unsqueeze(-1)


class Draws(NamedTuple):
    """The positions to pick a token at: for each sequence, one more than its draft is long."""

    rows: Tensor  # int32, of the logits
    keys: Tensor  # int64, the bits of each one's noise key
    temperatures: Tensor  # fp32; 0 is greedy
    floors: Tensor  # fp32, the least logit that may be picked
    guesses: Tensor  # int32, the draft token, or −1 after the last
    starts: Tensor  # int32 [sequences + 1]


def normalise(x: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


def gate(gate_up: Tensor) -> Tensor:
    gates, up = gate_up.float().chunk(2, dim=1)
    return (silu(gates) * up).to(gate_up.dtype)


def int8_linear(x: Tensor, weight: Matrix) -> Tensor:
    parts = (
        slice(at, at + _OUTPUTS_AT_ONCE) for at in range(0, len(weight.values), _OUTPUTS_AT_ONCE)
    )
    return torch.cat([linear(x.float(), weight.rows(part)).to(x.dtype) for part in parts], dim=1)


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch) -> Tensor:
    """Returns the queries, as [tokens, heads, head_dim]."""
    kv_heads, head_dim = cache.keys.shape[1:]
    biased = qkv.float() if heads.bias is None else qkv + heads.bias
    q, k, v = biased.unflatten(1, (-1, head_dim)).split([heads.count, kv_heads, kv_heads], dim=1)
    if norm := heads.norm:
        q, k = (normalise(x, Norm(w, norm.eps)) for x, w in zip((q, k), norm.weight, strict=True))
    if heads.rope is not None:
        q, k = (_rotate(x, heads.rope[batch.positions]) for x in (q, k))
    is_real = batch.slots >= 0
    cache.keys[batch.slots[is_real]] = k[is_real].to(qkv.dtype)
    cache.values[batch.slots[is_real]] = v[is_real].to(qkv.dtype)
    queries: Tensor = q.to(qkv.dtype).contiguous()
    return queries


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None, 0], rope[:, None, 1]
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def attend(queries: Tensor, window: int, cache: LayerCache, batch: Batch) -> Tensor:
    """Returns each token's heads side by side. A token of padding gets zeros."""
    mixed = torch.zeros_like(queries)
    starts, positions = batch.starts.tolist(), batch.positions.tolist()
    for table, (start, end) in zip(batch.block_tables, pairwise(starts), strict=True):
        if start == end:
            continue
        context = torch.arange(positions[end - 1] + 1, device=queries.device)
        slots = table[context // BLOCK_TOKENS] * BLOCK_TOKENS + context % BLOCK_TOKENS
        # [kv_heads, context, head_dim]
        k, v = (each[slots].float().transpose(0, 1) for each in (cache.keys, cache.values))
        for first in range(start, end, _QUERIES_AT_ONCE):
            some = slice(first, min(first + _QUERIES_AT_ONCE, end))
            age = batch.positions[some, None] - context
            is_visible = (age >= 0) & (age < (window or len(context)))
            q = queries[some].float().view(len(age), len(k), -1, k.shape[2])
            scores = torch.einsum("thgd,hcd->hgtc", q, k) * k.shape[2] ** -0.5
            weights = scores.masked_fill_(~is_visible, -torch.inf).softmax(dim=3)
            mixed[some] = torch.einsum("hgtc,hcd->thgd", weights, v).flatten(1, 2)
    return mixed.flatten(1)


def route(scores: Tensor, top_k: int, rescales: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares, both [tokens, top_k]. A tie goes to the first."""
    shares, choices = scores.float().softmax(dim=1).sort(dim=1, descending=True, stable=True)
    shares = shares[:, :top_k] / (shares[:, :top_k].sum(dim=1, keepdim=True) if rescales else 1)
    return choices[:, :top_k].int().contiguous(), shares.contiguous()


def mix_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(choices.flatten().tolist())):
        tokens, ranks = torch.where(choices == expert)
        hidden = gate(linear(x[tokens].float(), gate_up.rows(expert)))
        mixed[tokens] += shares[tokens, ranks, None] * linear(hidden, down.rows(expert))
    return mixed.to(x.dtype)


def pick(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Each draw's token, or −1 if a draft before it was rejected; and its `noise.lead`."""
    tokens = torch.full_like(draws.rows, -1)
    leads = torch.zeros_like(draws.temperatures)
    starts = draws.starts.tolist()
    for start, end in pairwise(starts):
        for draw in range(start, end):
            scores = logits[draws.rows[draw]].double()
            noised = scores.masked_fill(scores < draws.floors[draw], -torch.inf)
            if temperature := float(draws.temperatures[draw]):
                noised += temperature * _gumbel(draws.keys[draw], len(scores))
            tokens[draw], leads[draw] = noised.argmax(), noised.softmax(dim=0).max()
            if tokens[draw] != draws.guesses[draw]:
                break
    return tokens, leads


def _gumbel(key: Tensor, count: int) -> Tensor:
    """`noise.uniform`'s draws, in signed integers because torch cannot shift unsigned ones."""

    def shift(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << 64 - bits) - 1)

    z = key + torch.arange(1, count + 1, device=key.device) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ shift(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ shift(z, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (shift(z ^ shift(z, 31), 12).double() + 0.5) / 2.0**52
    return -(-uniform.log()).log()


class Ops(NamedTuple):
    """A set of these operations. Any may be replaced by a faster one."""

    normalise: Callable[[Tensor, Norm], Tensor] = normalise
    gate: Callable[[Tensor], Tensor] = gate
    int8_linear: Callable[[Tensor, Matrix], Tensor] = int8_linear
    rotate_and_cache: Callable[[Tensor, Heads, LayerCache, Batch], Tensor] = rotate_and_cache
    attend: Callable[[Tensor, int, LayerCache, Batch], Tensor] = attend
    route: Callable[[Tensor, int, bool], tuple[Tensor, Tensor]] = route
    mix_experts: Callable[[Tensor, Tensor, Tensor, Matrix, Matrix], Tensor] = mix_experts
    pick: Callable[[Tensor, Draws], tuple[Tensor, Tensor]] = pick


REFERENCE = Ops()
