"""Causal attention over the paged KV cache, for a ragged batch: prefill, verify and decode alike.

A tile is a few tokens of one sequence, with all the query heads that share one KV head. So a
verify row reads its KV once, as a decode does. A context that is more than a fair share of the
batch's work is split between programs, and a second kernel merges their parts. The programs work
out that split for themselves, since a captured pass is launched without knowing its sequences.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import LayerCache

_SHARES = 1024  # of a batch's work: enough that the last few leave little of the GPU idle
_MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = 128
_USUAL_SEQUENCES, _MOST_SEQUENCES = 256, 1024
_MERGING_PROGRAMS = 4096


class _Tiling(NamedTuple):
    rows: int  # tokens, times the query heads that share a KV head
    keys: int
    warps: int
    stages: int


def _tiling(head_bytes: int) -> _Tiling:
    """Wide heads get small tiles, to fit in shared memory."""
    return _Tiling(32, 32, 4, 2) if head_bytes > 256 else _Tiling(64, 64, 4, 2)


@triton.jit
def _of(values: tl.tensor, is_it: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_it, values, 0), axis=0)


@triton.jit(do_not_specialize=["sequences", "table_width", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [parts, TOKENS, heads, DIM], of the contexts that are split
    masses: tl.tensor,  # [parts, TOKENS, heads], the log2 of each part's softmax denominator
    places: tl.tensor,  # [tokens, 2]: where in those two a token's parts begin, and how many it has
    sequences: int,
    table_width: int,
    window: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SHARES: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = BLOCK_ROWS // GROUP
    kv_head, item = tl.program_id(0), tl.program_id(1)

    # Each sequence has an item for every split of every tile.
    index = tl.arange(0, BLOCK_SEQUENCES)
    run_starts = tl.load(starts + index, index < sequences, other=0)
    run_ends = tl.load(starts + index + 1, index < sequences, other=0)
    contexts = tl.load(positions + run_ends - 1, run_ends > run_starts, other=-1) + 1
    tiles = tl.cdiv(run_ends - run_starts, TOKENS)
    reaches = tl.where(window > 0, tl.minimum(contexts, window), contexts).to(tl.float32)
    fair_keys = tl.maximum(tl.sum(tiles * reaches, axis=0) / SHARES, LEAST_KEYS)
    all_splits = tl.minimum(tl.maximum((reaches / fair_keys).to(tl.int32), 1), MOST_SPLITS)
    items = tiles * all_splits
    item_ends = tl.cumsum(items, axis=0)
    sequence = tl.sum((item_ends <= item).to(tl.int32), axis=0)
    if sequence >= sequences:
        return

    # A prompt's last tiles go first, since they take longest.
    is_own = index == sequence
    splits, from_last = _of(all_splits, is_own), _of(item_ends, is_own) - 1 - item
    split = from_last % splits
    first = tl.load(starts + sequence) + from_last // splits * TOKENS
    count = tl.minimum(tl.load(starts + sequence + 1) - first, TOKENS)
    first_position = tl.load(positions + first)
    context = first_position + count
    reach = tl.where(window > 0, window, context)
    oldest = tl.maximum(first_position + 1 - reach, 0) // BLOCK_KEYS * BLOCK_KEYS
    share = tl.cdiv(context - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, context)

    row, channel = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    is_real, position = token < count, first_position + token
    own = ((first + token).to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * DIM + channel
    inside = is_real[:, None] & (channel < DIM)
    q = tl.load(queries + own, inside, other=0.0)

    table = tables + sequence.to(tl.int64) * table_width
    top = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, for a row that sees none of this part
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for base in range(begin, end, BLOCK_KEYS):
        key = base + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + key // PAGE, key < end, other=0) * PAGE + key % PAGE
        offsets = (slot.to(tl.int64)[:, None] * KV_HEADS + kv_head) * DIM + channel
        is_cached = (key < end)[:, None] & (channel < DIM)
        k = tl.load(keys + offsets, is_cached, other=0.0)
        v = tl.load(values + offsets, is_cached, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if (base + BLOCK_KEYS > first_position + 1) | (base + reach < context):
            age = position[:, None] - key[None, :]
            scores = tl.where((age >= 0) & (age < reach), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    part = _of(tl.cumsum(tl.where(all_splits > 1, items, 0), axis=0), is_own) - 1 - from_last
    if (split == splits - 1) & (kv_head == 0):
        tl.store(places + 2 * (first + token), part * TOKENS + token, is_real)
        tl.store(places + 2 * (first + token) + 1, splits, is_real)
    if splits == 1:
        tl.store(out + own, mixed, inside)
    else:
        place = (part * TOKENS + token) * KV_HEADS * GROUP + head
        tl.store(parts + place[:, None] * DIM + channel, mixed, inside)
        tl.store(masses + place, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["sequences"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    sequences: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A token of padding has no parts, and so gets zeros."""
    token, split, channel = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    place, splits = tl.load(places + 2 * token), tl.load(places + 2 * token + 1)
    splits = tl.where(token < tl.load(starts + sequences), splits, 0)
    if splits == 1:
        return
    for head in range(tl.program_id(1), HEADS, tl.num_programs(1)):
        part = (place + split * TOKENS) * HEADS + head
        mass = tl.load(masses + part, split < splits, other=-float("inf"))
        is_written = (split < splits)[:, None] & (channel < DIM)[None, :]
        values = tl.load(parts + part[:, None] * DIM + channel[None, :], is_written, other=0.0)
        weights = tl.exp2(mass - tl.maximum(tl.max(mass, axis=0), -1e30))
        merged = tl.sum(values * weights[:, None], axis=0)
        merged /= tl.maximum(tl.sum(weights, axis=0), 1e-30)
        tl.store(out + (token.to(tl.int64) * HEADS + head) * DIM + channel, merged, channel < DIM)


def attend(queries: Tensor, window: int, cache: LayerCache, batch: Batch) -> Tensor:
    (tokens, heads, dim), kv_heads = queries.shape, cache.keys.shape[1]
    (sequences, table_width), group = batch.block_tables.shape, heads // kv_heads
    assert sequences <= _MOST_SEQUENCES
    block_dim = max(16, triton.next_power_of_2(dim))
    tiling = _tiling(block_dim * queries.itemsize)
    block_rows = max(tiling.rows, triton.next_power_of_2(group))
    tile_tokens, shares = block_rows // group, triton.cdiv(_SHARES, kv_heads)

    out, places = torch.empty_like(queries), batch.starts.new_empty(tokens, 2)
    masses = queries.new_empty(shares + 1, tile_tokens, heads, dtype=torch.float32)
    parts = masses.new_empty(*masses.shape, dim)
    most_tiles = min(tokens, tokens // tile_tokens + sequences)
    most_splits = min(triton.cdiv(table_width * BLOCK_TOKENS, _LEAST_SPLIT_KEYS), _MOST_SPLITS)
    _attend[kv_heads, min(most_tiles + shares, most_tiles * most_splits)](
        queries, cache.keys, cache.values, batch.positions, batch.starts, batch.block_tables,
        out, parts, masses, places, sequences, table_width, window, dim**-0.5 / math.log(2),
        kv_heads, group, dim, BLOCK_TOKENS, shares, _LEAST_SPLIT_KEYS, _MOST_SPLITS,
        _USUAL_SEQUENCES if sequences <= _USUAL_SEQUENCES else _MOST_SEQUENCES,
        block_rows, tiling.keys, block_dim, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _merge[tokens, min(heads, triton.cdiv(_MERGING_PROGRAMS, max(tokens, 1)))](
        parts, masses, places, batch.starts, out, sequences,
        heads, dim, tile_tokens, _MOST_SPLITS, block_dim,
    )  # fmt: skip
    return out.flatten(1)
