"""`w8a8` and `w4a8`: lays weights and rows out for `integer_tile`, and multiplies them."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from spectre_ray.kernels.cpu.integer_tile import (
    GROUP,
    OFFSET_WORD,
    QUADS,
    ROW_WORDS,
    SCALE_WORD,
    group_bytes,
)
from spectre_ray.kernels.cpu.packing import Allocator, in_parts
from spectre_ray.kernels.cpu.simd import (
    LANES,
    Pointer,
    at,
    lane_max,
    lane_sum,
    load,
    maximum,
    rint,
    run_panel,
    splat,
    store_bytes,
)
from spectre_ray.kernels.cpu.threads import share_of
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.jit import compile_lock, kernel

Grouped: TypeAlias = NDArray[np.uint8]
"""[panels, groups, `group_bytes`, columns]. Its four axes tell it from other `Panels`."""

Rounded: TypeAlias = NDArray[np.int32]
"""[groups, rows, ROW_WORDS]"""

PANEL, _VECTOR = HOST.panel, HOST.lanes
_ROWS_AT_ONCE = 96  # whose sums stay in the nearest cache
# Where a group's largest weight may land, in steps past the last one. The least error wins.
_REACHES = {8: np.array([0], np.float32), 4: np.array([0, -0.8, -0.4, 0.4, 0.8], np.float32)}


def pack_grouped(weight: torch.Tensor, allocate: Allocator, bits: int) -> Grouped:
    """Its inputs are whole groups. Outputs are padded with zeros to whole panels."""
    _compile_packing()
    outputs, inputs = weight.shape
    panels = allocate((-(-outputs // PANEL), inputs // GROUP, group_bytes(bits), PANEL), np.uint8)
    for rows, part in in_parts(weight, panels):
        _pack(rows.float().numpy(), part, _REACHES[bits])
    return panels


@cache
def _compile_packing() -> None:
    """It comes before a replica's warm-up, and so takes the lock itself."""
    with compile_lock():
        _pack(
            np.empty((0, 0), np.float32), np.empty((0, 0, group_bytes(8), 0), np.uint8), _REACHES[8]
        )


@kernel
def _bits_of(weights: Grouped) -> int:
    return int((weights.shape[2] - 2) * 8 // GROUP)


@kernel
def _pack(rows: Floats, panels: Grouped, reaches: Floats) -> None:
    bits, block = _bits_of(panels), np.empty((GROUP, PANEL), np.float32)
    offset, stored = np.float32(1 << bits - 1), QUADS * bits // 8
    for panel in range(len(panels)):
        for group in range(panels.shape[1]):
            for column in range(PANEL):
                for k in range(GROUP):
                    block[k, column] = rows[panel * PANEL + column, group * GROUP + k]
            scales = _best_scales(block, offset, reaches)
            halves = (scales.view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)  # as bf16
            inverses = _inverses((halves << np.uint32(16)).astype(np.uint32).view(np.float32))
            words = panels[panel, group].reshape(-1).view(np.uint32).reshape(-1, _VECTOR)
            words[:] = 0
            for k in range(GROUP):
                quad = k // 4
                shift = np.uint32(8 * (k % 4) + 4 * (quad // stored))
                for half in range(2):
                    for lane in range(_VECTOR):
                        column = half * _VECTOR + lane
                        step = _step(block[k, column] * inverses[column], offset) + offset
                        words[half * stored + quad % stored, lane] |= (
                            np.uint32(np.int32(step)) << shift
                        )
            for lane in range(_VECTOR):
                words[2 * stored, lane] = halves[lane] | halves[_VECTOR + lane] << np.uint32(16)


@kernel
def _step(value: np.float32, offset: np.float32) -> Any:
    return min(max(np.rint(value), -offset), offset - np.float32(1))


@kernel
def _inverses(scales: Floats) -> Floats:
    inverses = np.empty(PANEL, np.float32)
    for column in range(PANEL):
        inverses[column] = np.float32(1) / scales[column] if abs(scales[column]) > 1e-30 else 0
    return inverses


@kernel
def _best_scales(block: Floats, offset: np.float32, reaches: Floats) -> Floats:
    """For each column. There is one more step below zero than above, and the largest weight gets
    it. Errors count by the size of their weights, since large weights matter most."""
    sums = np.zeros((5, PANEL), np.float32)
    largest, best, scales, products, squares = sums[0], sums[1], sums[2], sums[3], sums[4]
    for k in range(GROUP):
        for column in range(PANEL):
            value = block[k, column]
            largest[column] = value if abs(value) > abs(largest[column]) else largest[column]
    inverses = _inverses(largest)
    for reach in reaches:
        sums[3:] = 0
        for k in range(GROUP):
            for column in range(PANEL):
                value = block[k, column] * inverses[column]
                step = _step(value * -(offset + reach), offset)
                products[column] += abs(value) * value * step
                squares[column] += abs(value) * step * step
        for column in range(PANEL):
            if products[column] ** 2 > best[column] * squares[column]:
                best[column] = products[column] ** 2 / squares[column]
                scales[column] = largest[column] * products[column] / squares[column]
    found: Floats = scales.copy()
    return found


@kernel
def unpack_grouped(panels: Grouped, rows: NDArray[np.int32]) -> Floats:
    """Reads rows of a packed weight as fp32."""
    bits, out = _bits_of(panels), np.empty((len(rows), panels.shape[1] * GROUP), np.float32)
    stored = QUADS * bits // 8
    for index in range(len(rows)):
        half, lane = divmod(rows[index] % PANEL, _VECTOR)
        for group in range(panels.shape[1]):
            words = panels[rows[index] // PANEL, group].reshape(-1).view(np.uint32)[lane::_VECTOR]
            scale = np.uint32(words[2 * stored] >> 16 * half << 16).view(np.float32)
            for k in range(GROUP):
                word = np.int64(words[half * stored + k // 4 % stored])
                step = word >> 8 * (k % 4) + 4 * (k // 4 // stored) & (1 << bits) - 1
                out[index, group * GROUP + k] = np.float32(step - (1 << bits - 1)) * scale
    return out


@kernel
def offset_of(weights: Grouped) -> int:
    return 1 << _bits_of(weights) - 1


@kernel
def round_rows(x: Floats, groups: int, offset: int) -> Rounded:
    """Each group of each row by itself."""
    out = np.empty((groups, len(x), ROW_WORDS), np.int32)
    scales = out.view(np.float32)
    for row in range(len(x)):
        for group in range(groups):
            low, high = load(at(x, (row, group * GROUP))), load(at(x, (row, group * GROUP + LANES)))
            zero = splat(0.0)
            largest = lane_max(maximum(maximum(low, zero - low), maximum(high, zero - high)))
            scale = max(largest, np.float32(1e-30)) / np.float32(127)
            low, high = rint(low / splat(scale)), rint(high / splat(scale))
            store_bytes(at(out, (group, row, 0)), low)
            store_bytes(at(out, (group, row, QUADS // 2)), high)
            scales[group, row, SCALE_WORD] = scale
            out[group, row, OFFSET_WORD] = -offset * np.int32(lane_sum(low + high))
    return out


@kernel
def multiply_panels(x: Rounded, weights: Grouped, out: Floats, shares: int, task: int) -> None:
    first, end = share_of(len(weights), shares, task)
    for panel in range(first, end):
        multiply_panel(x, _bits_of(weights), at(weights, (panel,)), None, out, panel * PANEL)


@kernel
def multiply_panel(
    x: Rounded, bits: int, panel: Pointer, scaling: Any, out: Floats, column: int
) -> None:
    groups, rows, _ = x.shape
    for top in range(0, rows, _ROWS_AT_ONCE):
        height = min(_ROWS_AT_ONCE, rows - top)
        for row in range(top, top + height):
            for index in range(PANEL):
                out[row, column + index] = 0
        operands = (
            at(x, (0, top)), rows * ROW_WORDS, height, panel, groups,
            at(out, (top, column)), out.shape[1],
        )  # fmt: skip
        run_panel(bits, operands, scaling)
