"""The product of fp32 rows and packed weights."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from spectre_ray.kernels.cpu.amx import BLOCK, Split, multiply_tiled, split_rows
from spectre_ray.kernels.cpu.integer_matmul import Rounded, multiply_panels, offset_of, round_rows
from spectre_ray.kernels.cpu.integer_tile import GROUP
from spectre_ray.kernels.cpu.linking import overloaded
from spectre_ray.kernels.cpu.packing import SCALE_ROWS, Panels
from spectre_ray.kernels.cpu.quantized_matmul import (
    QuantizedPanels,
    in_order,
    multiply_exactly,
    multiply_rounded,
    quantized_expert,
)
from spectre_ray.kernels.cpu.simd import LANES, Pointer, advance, at, run_tile
from spectre_ray.kernels.cpu.threads import THREADS, Board, job_of, run_all, share_of
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.jit import kernel

Matrix: TypeAlias = Panels | QuantizedPanels

PANEL = HOST.panel
TILE_ROWS = HOST.tile_rows
_SHARES_PER_THREAD = 24  # so that a thread which loses its core holds up little
_SHARE_BYTES = 512 << 10  # at least, as each share starts with nothing prefetched
_PANELS_OF_TALL_SHARE = 8
_PREFETCH_BYTES = 4096
_SMALL_PANEL_BYTES = 32 << 10


@kernel
def scratch(rows: int, width: int) -> Floats:
    """Rows with slack at the end: a vector may overrun them, and they avoid one cache set."""
    return np.empty((rows, width + LANES), np.float32)


@kernel
def _inputs_of(weights: Panels) -> int:
    if weights.ndim == 5:
        return int(weights.shape[1] * BLOCK)
    if weights.ndim == 4:
        return int(weights.shape[1] * GROUP)
    return int(weights.shape[1] - SCALE_ROWS * (weights.itemsize == 1))


@kernel
def _quantized_inputs_of(weights: QuantizedPanels) -> int:
    return weights.inputs


inputs_of: Callable[[Matrix], int] = overloaded(_inputs_of, _quantized_inputs_of)


@kernel
def _expert_of(stack: Panels, index: int) -> Panels:
    expert: Panels = stack[index]
    return expert


expert_of: Callable[[Matrix, int], Matrix] = overloaded(_expert_of, quantized_expert)


@kernel
def multiply(
    x: Pointer,
    x_stride: int,
    rows: int,
    weights: Panels,
    first: int,
    count: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    prefetch: tuple[int, int],
) -> None:
    """Multiplies at most `TILE_ROWS` rows by `count` panels, over their first `depth` inputs.

    `prefetch` is the tile's `ahead` and `pace`.
    """
    stride = weights.shape[1] * weights.shape[2]
    done = 0
    while done < count:
        panels, target = at(weights, (first + done,)), advance(out, done * PANEL)
        operands = (x, x_stride, panels, stride, target, out_stride, depth, accumulate, *prefetch)
        done += run_tile(rows, count - done, operands)


@kernel
def _multiply_share(x: Floats, weights: Panels, out: Floats, shares: int, task: int) -> None:
    rows, depth = len(x), _inputs_of(weights)
    first, end = share_of(len(weights), shares, task)
    panel_bytes, k_bytes = weights.strides[:2]
    tiles = -(-rows // TILE_ROWS)
    if tiles == 0:
        return
    if tiles == 1:
        # A wide tile reads several panels at once. If they are short, it fetches the next few.
        is_short = rows <= 2 and panel_bytes <= _SMALL_PANEL_BYTES
        ahead = 4 // rows * panel_bytes if is_short else _PREFETCH_BYTES
        multiply(
            at(x, (0,)), x.shape[1], rows, weights, first, end - first, depth,
            at(out, (0, first * PANEL)), out.shape[1], False, (ahead, k_bytes),
        )  # fmt: skip
        return
    # A panel stays in cache while all the rows pass over it, and each tile fetches a part of the
    # next. So memory is read all the while that the multipliers work.
    pace = -(-k_bytes // tiles)
    for panel in range(first, end):
        for tile in range(tiles):
            top, bottom = tile * rows // tiles, (tile + 1) * rows // tiles
            prefetch = panel_bytes + tile * panel_bytes // tiles, pace
            multiply(
                at(x, (top,)), x.shape[1], bottom - top, weights, panel, 1, depth,
                at(out, (top, panel * PANEL)), out.shape[1], False, prefetch,
            )  # fmt: skip


_multiplying, _multiplying_split = job_of(_multiply_share), job_of(multiply_tiled)
_multiplying_rounded = job_of(multiply_panels)
_quantized_exactly, _quantized_rounded = job_of(multiply_exactly), job_of(multiply_rounded)


@kernel
def _run_rounded(x: Rounded, weights: Panels, out: Floats, shares: int, board: Board) -> None:
    run_all(board, _multiplying_rounded((x, weights, out, shares)), shares)


@kernel
def _run_split(x: Split, weights: Panels, board: Board) -> Floats:
    out, shares = (
        scratch(len(x) * x.shape[3], len(weights) * PANEL),
        _shares(1, weights.nbytes, board),
    )
    if len(x) > 2:  # each share must first bring the rows into its cache
        shares = max(board[THREADS], min(shares, len(weights) // _PANELS_OF_TALL_SHARE))
    run_all(board, _multiplying_split((x, weights, out, shares)), shares)
    return out


@kernel
def _run_quantized(x: Floats, rounded: Rounded, weights: QuantizedPanels, board: Board) -> Floats:
    out = scratch(len(x), len(weights.steps) * PANEL)
    shares = _shares(len(x), weights.steps.nbytes, board)
    if weights.rounds_rows:
        run_all(board, _quantized_rounded((rounded, weights, out, shares)), shares)
    else:
        run_all(board, _quantized_exactly((x, weights, out, shares)), shares)
    return out


@kernel
def _shares(rows: int, weight_bytes: int, board: Board) -> int:
    threads, work = board[THREADS], weight_bytes * -(-rows // TILE_ROWS)
    return int(threads * min(max(1, work // (threads * _SHARE_BYTES)), _SHARES_PER_THREAD))


@kernel
def _matmul(x: Floats, weights: Panels, board: Board) -> Floats:
    if weights.ndim == 5:  # which is settled as it compiles
        return _run_split(split_rows(x, weights.shape[1]), weights, board)[: len(x)]
    out, shares = scratch(len(x), len(weights) * PANEL), _shares(len(x), weights.nbytes, board)
    if weights.ndim == 4:
        rounded = round_rows(x, weights.shape[1], offset_of(weights))
        _run_rounded(rounded, weights, out, shares, board)
    else:
        run_all(board, _multiplying((x, weights, out, shares)), shares)
    return out


@kernel
def _quantized_matmul(x: Floats, weights: QuantizedPanels, board: Board) -> Floats:
    ordered = in_order(x, weights.order)
    rounded = round_rows(ordered, len(weights.scale_index) if weights.rounds_rows else 0, 1)
    return _run_quantized(ordered, rounded, weights, board)


matmul: Callable[[Floats, Matrix, Board], Floats] = overloaded(_matmul, _quantized_matmul)
"""Returns `scratch` rows of x · weightsᵀ."""
