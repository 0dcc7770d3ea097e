"""The product of fp32 rows and bf16 weights on Intel's matrix unit, AMX.

The unit multiplies only bf16, and adds in fp32. An fp32 value is exactly the sum of three bf16
ones, so each row is split into those parts and nothing is rounded away. An output is summed block
by block and part by part, whatever the batch, but in another order than `tile` has.
"""

from functools import partial
from itertools import cycle, product
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from spectre_ray.kernels.cpu import tile
from spectre_ray.kernels.cpu.packing import Allocator, in_parts
from spectre_ray.kernels.cpu.simd import at, primitive
from spectre_ray.kernels.cpu.threads import share_of
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel

Tiled: TypeAlias = NDArray[np.uint32]
"""[panels, blocks, 2, SIDE pairs of inputs, SIDE columns]. Its five axes tell it from `Panels`."""

Split: TypeAlias = NDArray[np.uint16]
"""[row tiles, blocks, 3 parts, a tile's rows, BLOCK], with zeros past the last row."""

SIDE = 16  # the most rows of a tile register, and its words in each
BLOCK = PANEL = 2 * SIDE  # the inputs and the columns that one step multiplies

_PARTS, _ROW_BYTES = 3, 4 * SIDE
_BLOCK_LINES = 2 * SIDE
_AHEAD_LINES = 128
_CACHED_BYTES = 1200 << 10  # of the split rows, that the second-level cache keeps beside a panel
_I8, _I64 = ir.IntType(8), ir.IntType(64)
_WORDS, _HALVES, _FLOATS = map(types.CPointer, (types.uint32, types.uint16, types.float32))

# The eight registers: sums for two tiles of rows by two of columns, those rows, and those columns.
_SUMS, _ROWS, _COLUMNS = ((0, 1), (2, 3)), (4, 5), (6, 7)


def pack_tiled(weight: torch.Tensor, allocate: Allocator) -> Tiled:
    """Its inputs are whole blocks. Outputs are padded with zeros to whole panels."""
    outputs, blocks = len(weight), weight.shape[1] // BLOCK
    panels = allocate((-(-outputs // PANEL), blocks, 2, SIDE, SIDE), np.uint32)
    for rows, part in in_parts(weight, panels, PANEL):
        pairs = rows.view(torch.uint16).numpy().view(np.uint32).reshape(-1, 2, SIDE, blocks, SIDE)
        part[:] = pairs.transpose(0, 3, 1, 4, 2)
    return panels


def unpack_tiled(panels: Tiled, rows: NDArray[np.int32]) -> Floats:
    """Reads rows of a packed weight as fp32."""
    pairs = np.ascontiguousarray(panels[rows // PANEL, :, rows // SIDE % 2, :, rows % SIDE])
    bits = pairs.view(np.uint16).reshape(len(rows), -1).astype(np.uint32) << 16
    return bits.view(np.float32)


def _instruction(builder: ir.IRBuilder, name: str, *arguments: Any) -> None:
    """A whole number names a register."""
    values = [_I8(each) if isinstance(each, int) else each for each in arguments]
    values = [builder.bitcast(v, _I8.as_pointer()) if v.type.is_pointer else v for v in values]
    tile.call_llvm(builder, f"x86.{name}", ir.VoidType(), *values)


def _emit_configure(builder: ir.IRBuilder, height: ir.Value) -> None:
    """Gives the registers their shapes. The layout of these 64 bytes is Intel's."""
    octets = ir.VectorType(_I8, 64)
    shapes = octets([1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8])
    for register in (*_SUMS[0], *_SUMS[1], *_ROWS):
        shapes = builder.insert_element(shapes, builder.trunc(height, _I8), _I64(48 + register))
    _instruction(builder, "ldtilecfg", cgutils.alloca_once_value(builder, shapes))


def _steps(tiles: int) -> tuple[Any, Any, Any]:
    """For that many tiles of rows at once: load the sums, add a block's products, store them."""

    def move(name: str) -> Any:
        def emit(builder: ir.IRBuilder, out: ir.Value, stride: ir.Value, height: ir.Value) -> None:
            for row, half in product(range(tiles), range(2)):
                top = builder.mul(builder.mul(stride, height), _I64(row))
                place = builder.gep(out, [builder.add(top, _I64(half * SIDE))])
                _instruction(builder, name, _SUMS[row][half], place, builder.mul(stride, _I64(4)))

        return primitive(types.void(_FLOATS, types.int64, types.int64), emit)

    def add(builder: ir.IRBuilder, weights: ir.Value, x: ir.Value, strides: ir.Value) -> None:
        between_parts, between_tiles = cgutils.unpack_tuple(builder, strides)
        for half, register in enumerate(_COLUMNS):
            columns = builder.gep(weights, [_I64(half * SIDE * SIDE)])
            _instruction(builder, "tileloadd64", register, columns, _I64(_ROW_BYTES))
        for (part, row), register in zip(product(range(_PARTS), range(tiles)), cycle(_ROWS)):
            rows = builder.gep(x, [builder.mul(between_parts, _I64(part))])
            rows = builder.gep(rows, [builder.mul(between_tiles, _I64(row))])
            _instruction(builder, "tileloadd64", register, rows, _I64(_ROW_BYTES))
            for half in range(2):
                _instruction(builder, "tdpbf16ps", _SUMS[row][half], register, _COLUMNS[half])

    adding = types.void(_WORDS, _HALVES, types.UniTuple(types.int64, 2))
    return move("tileloadd64"), primitive(adding, add), move("tilestored64")


_configure = primitive(types.void(types.int64), _emit_configure)
_release = primitive(
    types.void(types.int64), lambda builder, _: _instruction(builder, "tilerelease")
)
_prefetch = primitive(types.void(_WORDS, types.int64), partial(tile.prefetch, to_nearest=False))
_prefetch_near = primitive(types.void(_WORDS, types.int64), tile.prefetch)
_load_one, _add_one, _store_one = _steps(1)
_load_two, _add_two, _store_two = _steps(2)


@kernel
def split_rows(x: Floats, blocks: int) -> Split:
    tiles = max(1, -(-len(x) // SIDE))
    height = max(1, -(-len(x) // tiles))
    memory = np.empty((tiles * blocks * _PARTS * height + 1) * BLOCK, np.uint16)
    skipped = -np.int64(memory.ctypes.data) % _ROW_BYTES // 2  # so that a row is one cache line
    out = memory[skipped : skipped - BLOCK].reshape((tiles, blocks, _PARTS, height, BLOCK))
    for row in range(tiles * height):
        which, place = divmod(row, height)
        for block in range(blocks):
            for k in range(BLOCK):
                rest = x[row, block * BLOCK + k] if row < len(x) else np.float32(0)
                for part in range(_PARTS):
                    leading = np.float32(rest).view(np.uint32) >> 16
                    out[which, block, part, place, k] = leading
                    rest -= np.uint32(leading << 16).view(np.float32)
    return out


@kernel
def multiply_tiled(x: Split, weights: Tiled, out: Floats, shares: int, task: int) -> None:
    """`out` has room for the rows of zeros too. Long rows go a stretch of blocks at a time."""
    tiles, blocks, _, height, _ = x.shape
    first, end = share_of(len(weights), shares, task)
    for row in range(tiles * height):
        for column in range(first * PANEL, end * PANEL):
            out[row, column] = 0
    stretch = -(-blocks // -(-x.nbytes // _CACHED_BYTES))
    _configure(height)
    for start in range(0, blocks, stretch):
        for panel in range(first, end):
            _multiply_panel(x, weights, panel, start, min(start + stretch, blocks), out)
    _release(0)  # or every switch of threads would save 8 KiB of registers


@kernel
def _multiply_panel(
    x: Split, weights: Tiled, panel: int, start: int, end: int, out: Floats
) -> None:
    """It stays in cache while the rows sweep over it, and each sweep fetches a part of the next."""
    tiles, blocks, _, height, _ = x.shape
    strides, sweeps = (height * BLOCK, x.strides[0] // x.itemsize), -(-tiles // 2)
    line = _AHEAD_LINES if sweeps == 1 else blocks * _BLOCK_LINES
    for top in range(0, tiles, 2):
        sums, has_two = at(out, (top * height, panel * PANEL)), top + 1 < tiles
        if has_two:
            _load_two(sums, out.shape[1], height)
        else:
            _load_one(sums, out.shape[1], height)
        for block in range(start, end):
            for _ in range(-(-_BLOCK_LINES // sweeps)):
                _prefetch(at(weights, (panel, start)), line * _ROW_BYTES)
                if sweeps == 1:  # and the next block moves up, or memory would wait for the unit
                    near = line - _AHEAD_LINES + _BLOCK_LINES
                    _prefetch_near(at(weights, (panel, start)), near * _ROW_BYTES)
                line += 1
            if has_two:
                _add_two(at(weights, (panel, block)), at(x, (top, block)), strides)
            else:
                _add_one(at(weights, (panel, block)), at(x, (top, block)), strides)
        if has_two:
            _store_two(sums, out.shape[1], height)
        else:
            _store_one(sums, out.shape[1], height)
