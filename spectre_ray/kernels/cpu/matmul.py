"""The product of fp32 rows and packed weights."""

import numpy as np

from spectre_ray.kernels.cpu.packing import SCALE_ROWS, Panels
from spectre_ray.kernels.cpu.simd import LANES, Pointer, advance, at, run_tile
from spectre_ray.kernels.cpu.threads import THREADS, Board, job_of, run_all
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.jit import kernel

PANEL = HOST.panel
TILE_ROWS = HOST.tile_rows
_SHARE_PANELS = 4  # the widest tile
_SHARES_PER_THREAD = 8


@kernel
def scratch(rows: int, width: int) -> Floats:
    """Rows with slack at the end: a vector may overrun them, and they avoid one cache set."""
    return np.empty((rows, width + LANES), np.float32)


@kernel
def inputs_of(weights: Panels) -> int:
    return int(weights.shape[1] - SCALE_ROWS * (weights.itemsize == 1))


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
) -> None:
    """Multiplies at most `TILE_ROWS` rows by `count` panels, over their first `depth` inputs."""
    stride = weights.shape[1] * weights.shape[2]
    done = 0
    while done < count:
        panels, target = at(weights, (first + done,)), advance(out, done * PANEL)
        operands = (x, x_stride, panels, stride, target, out_stride, depth, accumulate)
        done += run_tile(rows, count - done, operands)


@kernel
def _multiply_share(x: Floats, weights: Panels, out: Floats, share: int, task: int) -> None:
    rows, depth = len(x), inputs_of(weights)
    first, end = task * share, min((task + 1) * share, len(weights))
    tiles = -(-rows // TILE_ROWS)
    # With several tiles, each panel stays in cache while all the rows pass over it.
    stride = end - first if tiles == 1 else 1
    for panel in range(first, end, stride):
        for tile in range(tiles):
            top, bottom = tile * rows // tiles, (tile + 1) * rows // tiles
            source, target = at(x, (top,)), at(out, (top, panel * PANEL))
            multiply(
                source, x.shape[1], bottom - top, weights, panel, stride, depth,
                target, out.shape[1], False,
            )  # fmt: skip


_multiplying = job_of(_multiply_share)


@kernel
def matmul(x: Floats, weights: Panels, board: Board) -> Floats:
    """Returns `scratch` rows of x · weightsᵀ."""
    out = scratch(len(x), len(weights) * PANEL)
    tiles = len(weights) // _SHARE_PANELS
    share = _SHARE_PANELS * max(1, tiles // (_SHARES_PER_THREAD * board[THREADS]))
    run_all(board, _multiplying((x, weights, out, share)), -(-len(weights) // share))
    return out
