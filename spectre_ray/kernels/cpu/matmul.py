"""The product of fp32 rows and packed weights."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from spectre_ray.kernels.cpu.packing import Panels
from spectre_ray.kernels.cpu.simd import LANES, Pointer, advance, at, claim, run_tile
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.jit import kernel, parallel_kernel

PANEL = HOST.panel
TILE_ROWS = HOST.tile_rows
_SHARE_PANELS = 4  # the widest tile
_SHARES_PER_THREAD = 4


@kernel
def scratch(rows: int, width: int) -> Floats:
    """Rows with slack at the end: a vector may overrun them, and they avoid one cache set."""
    return np.empty((rows, width + LANES), np.float32)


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
def _multiply_panels(x: Floats, weights: Panels, first: int, count: int, out: Floats) -> None:
    rows, depth = len(x), weights.shape[1]
    tiles = -(-rows // TILE_ROWS)
    # With several tiles, each panel stays in cache while all the rows pass over it.
    stride = count if tiles == 1 else 1
    for panel in range(first, first + count, stride):
        for tile in range(tiles):
            top, bottom = tile * rows // tiles, (tile + 1) * rows // tiles
            source, target = at(x, (top,)), at(out, (top, panel * PANEL))
            multiply(
                source, x.shape[1], bottom - top, weights, panel, stride, depth,
                target, out.shape[1], False,
            )  # fmt: skip


@kernel
def _work(x: Floats, weights: Panels, out: Floats, share: int, counter: NDArray[np.int64]) -> None:
    first = claim(counter) * share
    while first < len(weights):
        _multiply_panels(x, weights, first, min(share, len(weights) - first), out)
        first = claim(counter) * share


@parallel_kernel
def _work_together(
    x: Floats, weights: Panels, out: Floats, share: int, counter: NDArray[np.int64], threads: int
) -> None:
    for _ in prange(threads):
        _work(x, weights, out, share, counter)


@kernel
def matmul(x: Floats, weights: Panels, threads: int) -> Floats:
    """Returns `scratch` rows of x · weightsᵀ."""
    out = scratch(len(x), len(weights) * PANEL)
    counter = np.zeros(1, np.int64)
    if threads == 1:
        _work(x, weights, out, len(weights), counter)
    else:
        # Threads claim shares as they go, so one that loses its core holds up little.
        tiles = len(weights) // _SHARE_PANELS
        share = _SHARE_PANELS * max(1, tiles // (_SHARES_PER_THREAD * threads))
        _work_together(x, weights, out, share, counter, threads)
    return out
