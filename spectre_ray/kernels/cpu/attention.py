"""Causal attention over the paged KV cache, which is stored as panels for the same tile.

keys    [kv_heads, blocks · panels per block, head_dim, PANEL]      columns are tokens
values  [kv_heads, blocks · panels per head, BLOCK_TOKENS, PANEL]   columns are channels
queries [kv_heads, tokens · group, head_dim], so that a group shares each load of its KV
"""

import numpy as np

from spectre_ray.kernels.batch import BLOCK_TOKENS, Ints
from spectre_ray.kernels.cpu.matmul import PANEL, TILE_ROWS, multiply, scratch
from spectre_ray.kernels.cpu.simd import (
    LANES,
    at,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from spectre_ray.kernels.cpu.threads import Board, job_of, run_all
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel

KEY_PANELS = BLOCK_TOKENS // PANEL

Cache = tuple[Floats, Floats]  # keys, values
Layout = tuple[Ints, Ints, Ints, Ints]  # a batch's positions, slots, starts and block tables
Recipe = tuple[int, Floats, Floats, float, Floats, int]  # the fields of `Heads`, empty for None


@kernel
def _normalise_head(head: Floats, weight: Floats, eps: float) -> None:
    total = np.float32(0)
    for i in range(len(weight)):
        total += head[i] * head[i]
    scale = np.float32((total / len(weight) + eps) ** -0.5)
    for i in range(len(weight)):
        head[i] = head[i] * scale * weight[i]


@kernel
def _rotate_head(head: Floats, cos: Floats, sin: Floats) -> None:
    low, high = head, head[len(cos) :]
    for i in range(len(cos)):
        low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]


@kernel
def rotate_and_cache(qkv: Floats, recipe: Recipe, cache: Cache, layout: Layout) -> Floats:
    """Changes `qkv` as its `Heads` say, caches the keys and values, and returns scaled queries."""
    heads, bias, norm, eps, rope, _ = recipe
    (keys, values), (positions, slots, _, _) = cache, layout
    kv_heads, head_dim = len(keys), keys.shape[2]
    group, value_panels = heads // kv_heads, -(-head_dim // PANEL)
    scale = np.float32(head_dim**-0.5)
    queries = np.empty((kv_heads, len(qkv) * group, head_dim), np.float32)
    for token in range(len(qkv)):
        position, row = positions[token], qkv[token]
        for i in range(len(bias)):
            row[i] += bias[i]
        for head in range(heads + kv_heads):
            if len(norm):
                _normalise_head(row[head * head_dim :], norm[int(head >= heads)], eps)
            if len(rope):
                _rotate_head(row[head * head_dim :], rope[position, 0], rope[position, 1])
        for head in range(heads):
            query = queries[head // group, token * group + head % group]
            source = row[head * head_dim :]
            for i in range(head_dim):
                query[i] = source[i] * scale
        block, slot = slots[token] // BLOCK_TOKENS, slots[token] % BLOCK_TOKENS
        for head in range(kv_heads):
            key = row[(heads + head) * head_dim :]
            value = row[(heads + kv_heads + head) * head_dim :]
            for i in range(head_dim):
                keys[head, block * KEY_PANELS + slot // PANEL, i, slot % PANEL] = key[i]
                values[head, block * value_panels + i // PANEL, slot, i % PANEL] = value[i]
    return queries


@kernel
def _exponentiate(scores: Floats, row: int, start: int, end: int, width: int) -> np.float32:
    """Turns a row's scores from `start` to `end` into softmax numerators, the rest into zeros."""
    scores[row, :start] = -np.inf
    scores[row, end:width] = -np.inf
    top = splat(-np.inf)
    for i in range(0, width, LANES):
        top = maximum(top, load(at(scores, (row, i))))
    top, total = splat(lane_max(top)), splat(0.0)
    for i in range(0, width, LANES):
        weight = exp(load(at(scores, (row, i))) - top)
        store(at(scores, (row, i)), weight)
        total = total + weight
    return np.float32(lane_sum(total))


@kernel
def _oldest_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@kernel
def _next_block(panels: Floats, table: Ints, index: int, per_block: int) -> tuple[int, int]:
    """What a tile should prefetch while it reads block `index` of a sequence."""
    following = table[min(index + 1, len(table) - 1)]
    return (following - table[index]) * per_block * panels.strides[0], panels.strides[1]


@kernel
def _attend_head(
    queries: Floats,
    window: int,
    cache: Cache,
    layout: Layout,
    sequence: int,
    head: int,
    scores: Floats,
    mixed: Floats,
    out: Floats,
) -> None:
    """All of one sequence's queries against one KV head, a tile of queries at a time."""
    keys, values = cache[0][head], cache[1][head]
    positions, _, starts, tables = layout
    group, head_dim = queries.shape[1] // len(positions), queries.shape[2]
    value_panels, stride = -(-head_dim // PANEL), scores.shape[1]
    totals = np.empty(TILE_ROWS, np.float32)
    end = starts[sequence + 1] * group
    for first in range(starts[sequence] * group, end, TILE_ROWS):
        rows = min(TILE_ROWS, end - first)
        skipped = _oldest_visible(positions[first // group], window) // BLOCK_TOKENS
        origin = skipped * BLOCK_TOKENS  # the position of the first score
        context = positions[(first + rows - 1) // group] + 1 - origin
        blocks = -(-context // BLOCK_TOKENS)
        table = tables[sequence, skipped : skipped + blocks]
        for i in range(blocks):
            multiply(
                at(queries, (head, first)), head_dim, rows,
                keys, table[i] * KEY_PANELS, KEY_PANELS, head_dim,
                at(scores, (0, i * BLOCK_TOKENS)), stride, False,
                _next_block(keys, table, i, KEY_PANELS),
            )  # fmt: skip
        for row in range(rows):
            position = positions[(first + row) // group]
            oldest, newest = _oldest_visible(position, window) - origin, position - origin
            totals[row] = _exponentiate(scores, row, oldest, newest + 1, blocks * BLOCK_TOKENS)
        for i in range(blocks):
            filled = min(BLOCK_TOKENS, context - i * BLOCK_TOKENS)
            multiply(
                at(scores, (0, i * BLOCK_TOKENS)), stride, rows,
                values, table[i] * value_panels, value_panels, filled,
                at(mixed, (0,)), mixed.shape[1], i > 0, _next_block(values, table, i, value_panels),
            )  # fmt: skip
        for row in range(rows):
            token, member = divmod(first + row, group)
            target = out[token, (head * group + member) * head_dim :]
            for i in range(head_dim):
                target[i] = mixed[row, i] / totals[row]


@kernel
def _attend_task(
    queries: Floats, window: int, cache: Cache, layout: Layout, out: Floats, task: int
) -> None:
    scores = scratch(TILE_ROWS, layout[3].shape[1] * BLOCK_TOKENS)
    mixed = scratch(TILE_ROWS, queries.shape[2] + PANEL)
    sequence, head = divmod(task, len(queries))
    _attend_head(queries, window, cache, layout, sequence, head, scores, mixed, out)


_attending = job_of(_attend_task)


@kernel
def attend(queries: Floats, window: int, cache: Cache, layout: Layout, board: Board) -> Floats:
    """Returns `scratch` rows of each token's heads, side by side."""
    tokens, sequences = len(layout[0]), len(layout[3])
    out = scratch(tokens, queries.size // tokens)
    run_all(board, _attending((queries, window, cache, layout, out)), sequences * len(queries))
    return out
