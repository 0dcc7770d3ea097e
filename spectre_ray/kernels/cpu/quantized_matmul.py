"""Keeps a checkpoint's 4-bit or 8-bit weights packed, with its own scales, and multiplies by them.

By default `quantized_tile` widens them to fp32 in use, so a product is that of the dequantised
weights. With `rounds_rows`, `integer_tile` multiplies the same steps by int8 rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre_ray.kernels.batch import Ints
from spectre_ray.kernels.cpu.integer_matmul import Rounded, multiply_panel
from spectre_ray.kernels.cpu.integer_tile import GROUP, QUADS
from spectre_ray.kernels.cpu.packing import Allocator, Panels, pack, unpack_rows
from spectre_ray.kernels.cpu.simd import Pointer, at, run_quantized_tile, run_tile, widen
from spectre_ray.kernels.cpu.threads import share_of
from spectre_ray.kernels.interface import Floats, Quantized
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.jit import kernel

PANEL, _VECTOR, _TILE_ROWS = HOST.panel, HOST.lanes, HOST.tile_rows
_WIDENED_GROUPS = (16 << 10) // (4 * GROUP * PANEL)  # which fill half of the nearest cache
_CACHE_LINE = 64


class QuantizedPanels(NamedTuple):
    """Inputs are sorted by their scale, and those that share one are padded to whole `GROUP`s.

    So any size of group, activation order or rank's part is multiplied by the same loop.
    """

    steps: NDArray[np.uint32]  # [panels, groups, 2, bits, lanes], as `integer_tile` reads them
    scales: Panels  # with an "input" for each of an output's scales
    zeros: NDArray[np.uint8]  # [panels, scales, PANEL]
    scale_index: Ints  # of each group
    order: Ints  # the input at each place, or −1 for padding
    inputs: int
    rounds_rows: bool


def pack_quantized(weight: Quantized, allocate: Allocator, rounds_rows: bool) -> QuantizedPanels:
    """Outputs are padded with zeros to whole panels."""
    outputs, inputs = weight.steps.shape
    scale_index, order = _arrange(weight.groups.numpy())
    steps, zeros = (
        np.pad(each.numpy(), ((0, -outputs % PANEL), (0, 0)))
        for each in (weight.steps, weight.zeros)
    )
    if not np.array_equal(order, np.arange(inputs)):
        steps = steps.take(order, axis=1)
    words: NDArray[Any] = np.ascontiguousarray(steps).view(np.uint32).reshape(len(steps), -1, QUADS)
    if weight.bits == 4:
        words = words[..., : QUADS // 2] | words[..., QUADS // 2 :] << 4
    by_panel = words.reshape(-1, 2, _VECTOR, *words.shape[1:]).transpose(0, 3, 1, 4, 2)
    return QuantizedPanels(
        _copy(by_panel, allocate),
        pack(weight.scales, allocate),
        _copy(zeros.reshape(-1, PANEL, zeros.shape[1]).transpose(0, 2, 1), allocate),
        scale_index,
        order,
        inputs,
        rounds_rows,
    )


def _arrange(scale_of_input: NDArray[np.int64]) -> tuple[Ints, Ints]:
    """Returns `scale_index` and `order`."""
    counts = np.bincount(scale_of_input)
    groups = -(-counts // GROUP)
    padding = groups * GROUP - counts
    places = np.arange(counts.sum()) + (padding.cumsum() - padding).repeat(counts)
    order = np.full(groups.sum() * GROUP, -1, np.int32)
    order[places] = scale_of_input.argsort(kind="stable")
    return np.arange(len(counts), dtype=np.int32).repeat(groups), order


def _copy(values: NDArray[Any], allocate: Allocator) -> NDArray[Any]:
    kept = allocate(values.shape, values.dtype)
    kept[...] = values
    return kept


def stack_quantized(experts: Sequence[QuantizedPanels], allocate: Allocator) -> QuantizedPanels:
    """In activation order, a rank's part of one may have more groups than another's."""

    def stack(arrays: Sequence[NDArray[Any]], padding: int = 0) -> NDArray[Any]:
        largest = map(max, zip(*(each.shape for each in arrays), strict=True))
        stacked = allocate((len(arrays), *largest), arrays[0].dtype)
        stacked.fill(padding)
        for target, array in zip(stacked, arrays, strict=True):
            target[tuple(map(slice, array.shape))] = array
        return stacked

    steps, scales, zeros, scale_index, order, inputs, rounds_rows = zip(*experts, strict=True)
    arrays = stack(steps), stack(scales), stack(zeros), stack(scale_index), stack(order, -1)
    return QuantizedPanels(*arrays, inputs[0], rounds_rows[0])


@kernel
def quantized_expert(stack: QuantizedPanels, index: int) -> QuantizedPanels:
    steps, scales, zeros, scale_index, order, inputs, rounds_rows = stack
    return QuantizedPanels(
        steps[index], scales[index], zeros[index], scale_index[index], order[index],
        inputs, rounds_rows,
    )  # fmt: skip


def unpack_quantized(weights: QuantizedPanels, rows: Ints) -> Floats:
    """Reads rows of a packed weight as fp32."""
    panel, column = np.divmod(rows, PANEL)
    steps = weights.steps[panel, :, column // _VECTOR, :, column % _VECTOR].copy().view(np.uint8)
    if steps.shape[2] < GROUP:
        steps = np.concatenate([steps & 15, steps >> 4], axis=2)
    zeros = weights.zeros[panel, :, column][:, weights.scale_index, None].astype(np.float32)
    scales = unpack_rows(weights.scales, rows)[:, weights.scale_index, None]
    values = ((steps - zeros) * scales).reshape(len(rows), len(weights.order))
    return values.take(weights.order.argsort()[-weights.inputs :], axis=1)


@kernel
def in_order(x: Floats, order: Ints) -> Floats:
    ordered = np.empty((len(x), len(order) + GROUP // 2), np.float32)  # rows avoid one cache set
    for row in range(len(x)):
        for place in range(len(order)):
            ordered[row, place] = x[row, order[place]] if order[place] >= 0 else 0
    return ordered


@kernel
def _scaling(weights: QuantizedPanels, panel: int, group: int) -> tuple[Pointer, Pointer, Pointer]:
    _, scales, zeros, scale_index, _, _, _ = weights
    return at(scales, (panel,)), at(zeros, (panel,)), at(scale_index, (group,))


@kernel
def _strip(
    weights: QuantizedPanels, panel: int, group: int, count: int
) -> tuple[Pointer, int, int, int]:
    steps = weights.steps
    return at(steps, (panel, group)), count, steps.strides[0], weights.zeros.shape[1]


@kernel
def multiply_rounded(
    x: Rounded, weights: QuantizedPanels, out: Floats, shares: int, task: int
) -> None:
    first, end = share_of(len(weights.steps), shares, task)
    steps = weights.steps
    for panel in range(first, end):
        scaling = _scaling(weights, panel, 0)
        multiply_panel(x, steps.shape[3], at(steps, (panel,)), scaling, out, panel * PANEL)


@kernel
def multiply_exactly(
    x: Floats, weights: QuantizedPanels, out: Floats, shares: int, task: int
) -> None:
    first, end = share_of(len(weights.steps), shares, task)
    if len(x) > _TILE_ROWS:
        room = np.empty(_WIDENED_GROUPS * GROUP * PANEL + _CACHE_LINE // 4, np.float32)
        aligned = room[-np.int64(room.ctypes.data) % _CACHE_LINE // 4 :]
        for panel in range(first, end):
            _widen_and_multiply(x, weights, panel, aligned, out)
        return
    _, groups, _, bits, _ = weights.steps.shape
    for panel in range(first, end, 2 if len(x) == 1 else 1):
        product = (
            _strip(weights, panel, 0, groups), at(x, (0,)), x.shape[1], len(x),
            len(x) == 1 and panel + 1 < end, at(out, (0, panel * PANEL)), out.shape[1],
        )  # fmt: skip
        run_quantized_tile(bits, product, _scaling(weights, panel, 0))


@kernel
def _widen_and_multiply(
    x: Floats, weights: QuantizedPanels, panel: int, widened: Floats, out: Floats
) -> None:
    """A few groups at a time are widened once for all the tiles of rows."""
    _, groups, _, bits, _ = weights.steps.shape
    rows, tiles = len(x), -(-len(x) // _TILE_ROWS)
    for start in range(0, groups, _WIDENED_GROUPS):
        count = min(_WIDENED_GROUPS, groups - start)
        strip = _strip(weights, panel, start, count)
        widen(bits, (strip, at(widened, (0,))), _scaling(weights, panel, start))
        for tile in range(tiles):
            top, bottom = tile * rows // tiles, (tile + 1) * rows // tiles
            operands = (
                at(x, (top, start * GROUP)), x.shape[1], at(widened, (0,)), 0,
                at(out, (top, panel * PANEL)), out.shape[1], count * GROUP, start > 0, 0, 0,
            )  # fmt: skip
            run_tile(bottom - top, 1, operands)
