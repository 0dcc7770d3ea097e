"""Causal attention over the paged KV cache, for a ragged batch: prefill, verify and decode alike.

A tile is a few tokens of one sequence, with all the query heads that share one KV head. So a
verify row reads its KV once, as a decode does. When there are too few tiles to fill the GPU, each
one's context is split between programs, and a second kernel merges their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import LayerCache

_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor
_MOST_SPLITS = 16
_LEAST_SPLIT_KEYS = 128
_USUAL_RUN = 4  # tokens. A captured pass is launched without knowing how many sequences it has.
_SEQUENCES_AT_ONCE = 256


@triton.jit
def _find_tile(
    starts: tl.tensor, sequences: int, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, its first token and its run's end, which may come first.

    Sequence s has the tiles from starts[s] // TOKENS + s. That leaves each enough, and needs no
    running sum.
    """
    tile, sequence = tl.program_id(0), -1
    for base in range(0, sequences, BLOCK):
        index = base + tl.arange(0, BLOCK)
        first_tiles = tl.load(starts + index, index < sequences, other=0) // TOKENS + index
        sequence += tl.sum(((first_tiles <= tile) & (index < sequences)).to(tl.int32), axis=0)
    start = tl.load(starts + sequence)
    first = start + (tile - start // TOKENS - sequence) * TOKENS
    return sequence, first, tl.load(starts + sequence + 1)


@triton.jit(do_not_specialize=["sequences", "table_width", "window", "splits"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,  # [tokens, heads, splits, DIM]
    masses: tl.tensor,  # [tokens, heads, splits], the log2 of each part's softmax denominator
    sequences: int,
    table_width: int,
    window: int,
    splits: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = BLOCK_ROWS // GROUP
    sequence, first, run_end = _find_tile(starts, sequences, TOKENS, BLOCK_SEQUENCES)
    if first >= run_end:
        return
    kv_head, split = tl.program_id(1), tl.program_id(2)
    count, first_position = tl.minimum(run_end - first, TOKENS), tl.load(positions + first)
    context = first_position + count
    reach = tl.where(window > 0, window, context)
    oldest = tl.maximum(first_position + 1 - reach, 0)
    share = tl.cdiv(tl.maximum(tl.cdiv(context - oldest, splits), LEAST_KEYS), BLOCK_KEYS)
    begin = oldest + split * share * BLOCK_KEYS
    end = tl.minimum(begin + share * BLOCK_KEYS, context)
    if begin >= end:
        return

    row, channel = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    is_real, position = row // GROUP < count, first_position + row // GROUP
    head = ((first + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    inside = is_real[:, None] & (channel < DIM)
    q = tl.load(queries + head[:, None] * DIM + channel, inside, other=0.0)

    table = tables + sequence.to(tl.int64) * table_width
    top = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, for a row that sees none of this part
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for base in range(begin, end, BLOCK_KEYS):
        key = base + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + key // PAGE, key < end, other=0).to(tl.int64) * PAGE + key % PAGE
        offsets = (slot[:, None] * KV_HEADS + kv_head) * DIM + channel
        is_cached = (key < end)[:, None] & (channel < DIM)
        k = tl.load(keys + offsets, is_cached, other=0.0)
        v = tl.load(values + offsets, is_cached, other=0.0)

        age = position[:, None] - key[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((age >= 0) & (age < reach), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        top = new_top

    part, total = head * splits + split, tl.maximum(total, 1e-30)
    tl.store(out + part[:, None] * DIM + channel, mixed / total[:, None], inside)
    if masses is not None:
        tl.store(masses + part, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS)
    channel, part = tl.arange(0, BLOCK_DIM), head * splits + split
    mass = tl.load(masses + part, split < splits, other=-float("inf"))
    weights = tl.exp2(mass - tl.maximum(tl.max(mass, axis=0), -1e30))
    is_written = (weights > 0)[:, None] & (channel < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + channel[None, :], is_written, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.maximum(tl.sum(weights, axis=0), 1e-30)
    tl.store(out + head * DIM + channel, merged, channel < DIM)


def attend(queries: Tensor, window: int, cache: LayerCache, batch: Batch) -> Tensor:
    (tokens, heads, dim), kv_heads = queries.shape, cache.keys.shape[1]
    (sequences, table_width), group = batch.block_tables.shape, heads // kv_heads
    block_dim = max(16, triton.next_power_of_2(dim))
    is_bulky = block_dim * queries.itemsize > 256  # for shared memory
    block_keys = 32 if is_bulky else 64
    block_rows = max(32 if is_bulky else 64, triton.next_power_of_2(group))
    tile_tokens = block_rows // group

    busy_tiles = max(tokens // tile_tokens, min(sequences, triton.cdiv(tokens, _USUAL_RUN)), 1)
    longest = triton.cdiv(table_width * BLOCK_TOKENS, _LEAST_SPLIT_KEYS)
    splits = max(1, min(_ENOUGH_PROGRAMS // (busy_tiles * kv_heads), longest, _MOST_SPLITS))
    if splits == 1:
        out = parts = torch.zeros_like(queries)
        masses = None
    else:
        out = torch.empty_like(queries)
        parts = queries.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        masses = parts.new_full((tokens, heads, splits), -math.inf)

    _attend[tokens // tile_tokens + sequences, kv_heads, splits](
        queries, cache.keys, cache.values, batch.positions, batch.starts, batch.block_tables,
        parts, masses, sequences, table_width, window, splits, dim**-0.5 / math.log(2),
        kv_heads, group, dim, BLOCK_TOKENS, _LEAST_SPLIT_KEYS,
        _SEQUENCES_AT_ONCE, block_rows, block_keys, block_dim, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * heads,)](parts, masses, out, splits, dim, _MOST_SPLITS, block_dim)
    return out.flatten(1)
