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
_QUERIES_AT_ONCE = _DRAWS_AT_ONCE = 32


class Matrix(NamedTuple):
    values: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    scales: Tensor | None = None  # of 8-bit values: [groups of inputs, outputs], for each expert

    def rows(self, index: Tensor | slice = slice(None)) -> Tensor:
        """In fp32."""
        values = self.values[index].float()
        if self.scales is None:
            return values
        grouped = values.view(len(values), len(self.scales), values.shape[1] // len(self.scales))
        return (grouped * self.scales.T[index, :, None]).flatten(1)

    def of(self, expert: int) -> "Matrix":
        return Matrix(*(part[expert] for part in self if part is not None))


class Draws(NamedTuple):
    """The positions to pick a token at: for each sequence, one more than its draft is long."""

    rows: Tensor  # int32, of the logits
    keys: Tensor  # int64, the bits of each one's noise key
    temperatures: Tensor  # fp32; 0 is greedy
    floors: Tensor  # fp32, the least logit that may be picked
    guesses: Tensor  # int32, the draft token, or −1 after the last
    starts: Tensor  # int32 [sequences + 1]


class Penalties(NamedTuple):
    """For each row of some logits."""

    history: Tensor  # int32, many sequences' tokens, as columns. One that has none is ignored.
    spans: Tensor  # int32 [rows, 3]: where a row's tokens begin, where its answer does, and the end
    sizes: Tensor  # fp32 [rows, 3]: its repetition, presence and frequency penalties


class Shard(NamedTuple):
    """One rank's run of the vocabulary."""

    first: int = 0
    all_gather: Callable[[Tensor], Tensor] = lambda columns: columns


WHOLE = Shard()


def normalise(x: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


def gate(gate_up: Tensor) -> Tensor:
    gates, up = gate_up.float().chunk(2, dim=1)
    return (silu(gates) * up).to(gate_up.dtype)


def int8_linear(x: Tensor, weight: Matrix) -> Tensor:
    """Or by any 8-bit weights."""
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
        hidden = gate(linear(x[tokens].float(), gate_up.of(expert).rows()))
        mixed[tokens] += shares[tokens, ranks, None] * linear(hidden, down.of(expert).rows())
    return mixed.to(x.dtype)


def penalise(logits: Tensor, penalties: Penalties) -> Tensor:
    """In fp32. Repetition counts the prompt too, and the others only the answer."""
    scores, vocab_size = logits.to(torch.float32, copy=True), logits.shape[1]
    table = zip(scores, penalties.spans.tolist(), penalties.sizes.tolist(), strict=True)
    history = penalties.history.clamp(-1, vocab_size) % (vocab_size + 1)
    for row, (begin, answer, end), (repetition, presence, frequency) in table:
        seen, used = (history[at:end].bincount(minlength=vocab_size + 1) for at in (begin, answer))
        row[:] = row.where(seen[:-1] == 0, (row / repetition).where(row > 0, row * repetition))
        row -= presence * (used[:-1] > 0) + frequency * used[:-1]
    return scores


def pick(logits: Tensor, draws: Draws, shard: Shard = WHOLE) -> tuple[Tensor, Tensor]:
    """Each draw's token, or −1 if a draft before it was rejected; and its `noise.lead`."""
    tokens = shard.first + torch.arange(logits.shape[1], device=logits.device)
    parts = []
    for first in range(0, len(draws.rows), _DRAWS_AT_ONCE):
        rows, keys, temperatures, floors = (f[first : first + _DRAWS_AT_ONCE] for f in draws[:4])
        scores = logits[rows].double()
        noised = scores.masked_fill(scores < floors[:, None], -torch.inf)
        noised += temperatures[:, None] * _gumbel(keys[:, None], tokens)
        top, winner = noised.max(dim=1)
        parts.append(torch.stack([winner + shard.first, top, noised.logsumexp(dim=1)], dim=1))
    every = shard.all_gather(torch.cat(parts))
    winners, tops, masses = (every[:, column::3] for column in range(3))
    picked = winners.gather(1, tops.argmax(dim=1, keepdim=True))[:, 0].int()
    leads = (tops.amax(dim=1) - masses.logsumexp(dim=1)).exp().float()

    is_miss = picked != draws.guesses
    misses = is_miss.cumsum(dim=0) - is_miss.int()  # before each draw, in any sequence
    index = torch.arange(len(picked), dtype=torch.int32, device=logits.device)
    starts = draws.starts[torch.searchsorted(draws.starts, index, right=True) - 1]
    is_reached = misses == misses[starts]
    return picked.where(is_reached, -1), leads.where(is_reached, 0)


def _gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """`noise.uniform`'s draws, in signed integers because torch cannot shift unsigned ones."""

    def shift(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << 64 - bits) - 1)

    z = keys + (tokens + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ shift(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ shift(z, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (shift(z ^ shift(z, 31), 12).double() + 0.5) / 2.0**52
    return -(-uniform.log()).log()


class Ops(NamedTuple):
    """A set of these operations. Any may be replaced by a faster one."""

    normalise: Callable[[Tensor, Norm], Tensor] = normalise
    gate: Callable[[Tensor], Tensor] = gate
    int8_linear: Callable[[Tensor, Matrix], Tensor] = int8_linear
    fp8_linear: Callable[[Tensor, Matrix], Tensor] = int8_linear  # it may round `x` to FP8
    rotate_and_cache: Callable[[Tensor, Heads, LayerCache, Batch], Tensor] = rotate_and_cache
    attend: Callable[[Tensor, int, LayerCache, Batch], Tensor] = attend
    route: Callable[[Tensor, int, bool], tuple[Tensor, Tensor]] = route
    mix_experts: Callable[[Tensor, Tensor, Tensor, Matrix, Matrix], Tensor] = mix_experts
    penalise: Callable[[Tensor, Penalties], Tensor] = penalise
    pick: Callable[[Tensor, Draws, Shard], tuple[Tensor, Tensor]] = pick


REFERENCE = Ops()
