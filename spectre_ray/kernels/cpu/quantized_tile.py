"""Emits the loops that widen a checkpoint's steps to fp32, as LLVM IR.

A weight is `step · scale − zero · scale`, which fp32 holds exactly if the scale has 16 bits. The
steps are in `integer_tile`'s layout. An output is the same chain of multiply-adds as in `tile`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from spectre_ray.kernels.cpu.integer_tile import GROUP, QUADS, Scaling, load_scaling
from spectre_ray.kernels.cpu.tile import call, prefetch, splat
from spectre_ray.kernels.isa import Isa

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_CACHE_LINE = 64


class Strip(NamedTuple):
    """Some groups of panels that lie one after another."""

    steps: ir.Value
    groups: ir.Value
    panel_bytes: ir.Value
    panel_scales: ir.Value  # of each column


class Widening(NamedTuple):
    strip: ir.Value
    out: ir.Value  # an fp32 panel


class Product(NamedTuple):
    """`out = x · strip`, for two panels if `is_wide`, which takes one row. Strides count floats."""

    strip: ir.Value
    x: ir.Value
    x_stride: ir.Value
    rows: ir.Value
    is_wide: ir.Value
    out: ir.Value
    out_stride: ir.Value


def emit_widening(
    builder: ir.IRBuilder, isa: Isa, bits: int, op: Widening, scaling: Scaling
) -> None:
    for k, weights in _each_input(builder, isa, bits, op.strip, scaling, width=1):
        for half, weight in enumerate(weights):
            place = builder.add(builder.mul(k, _I64(isa.panel)), _I64(half * isa.lanes))
            _store(builder, weight, op.out, place)


def emit_product(builder: ir.IRBuilder, isa: Isa, bits: int, op: Product, scaling: Scaling) -> None:
    """For at most a tile of rows. The weights never leave their registers."""
    with builder.if_else(op.is_wide) as (wide, narrow):
        with wide:  # since one row's two sums would not hide an add's latency
            _emit_tile(builder, isa, bits, op, scaling, height=1, width=2)
        with narrow:
            for height in range(1, isa.tile_rows + 1):
                with builder.if_then(builder.icmp_signed("==", op.rows, _I64(height))):
                    _emit_tile(builder, isa, bits, op, scaling, height, width=1)


def _emit_tile(
    builder: ir.IRBuilder,
    isa: Isa,
    bits: int,
    op: Product,
    scaling: Scaling,
    height: int,
    width: int,
) -> None:
    nothing = ir.VectorType(_F32, isa.lanes)([0.0] * isa.lanes)
    sums = [
        [cgutils.alloca_once_value(builder, nothing) for _ in range(2 * width)]
        for _ in range(height)
    ]
    rows = [builder.gep(op.x, [builder.mul(_I64(row), op.x_stride)]) for row in range(height)]
    for k, weights in _each_input(builder, isa, bits, op.strip, scaling, width):
        for row, totals in zip(rows, sums, strict=True):
            x = splat(builder, builder.load(builder.gep(row, [k])), isa.lanes)
            for weight, total in zip(weights, totals, strict=True):
                builder.store(call(builder, "fmuladd", x, weight, builder.load(total)), total)
    for index, totals in enumerate(sums):
        for column, total in enumerate(totals):
            place = builder.add(builder.mul(_I64(index), op.out_stride), _I64(column * isa.lanes))
            _store(builder, builder.load(total), op.out, place)


def _each_input(
    builder: ir.IRBuilder, isa: Isa, bits: int, fields: ir.Value, scaling: Scaling, width: int
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Emits the loops over a strip, and from within them yields each `k` and its weights.

    Meanwhile it prefetches the next `width` panels.
    """
    strip = Strip(*cgutils.unpack_tuple(builder, fields))
    words, floats = (ir.VectorType(kind, isa.lanes) for kind in (_I32, _F32))
    octets = builder.bitcast(strip.steps, ir.IntType(8).as_pointer())
    size, mask = GROUP * bits // 8 * isa.panel, words([(1 << bits) - 1] * isa.lanes)
    with cgutils.for_range(builder, strip.groups) as group:
        vectors = []
        for panel in map(_I64, range(width)):
            place = builder.mul(group.index, _I64(size))
            start = builder.gep(octets, [builder.add(place, builder.mul(panel, strip.panel_bytes))])
            ahead = builder.gep(start, [builder.mul(_I64(width), strip.panel_bytes)])
            for line in range(0, size, _CACHE_LINE):
                prefetch(builder, ahead, _I64(line))
            for half in range(2):
                skipped = builder.mul(panel, strip.panel_scales)
                scale, zero = load_scaling(builder, isa, scaling, group.index, half, skipped)
                offset = builder.fmul(builder.sitofp(builder.neg(zero), floats), scale)
                first = builder.gep(builder.bitcast(start, words.as_pointer()), [_I64(half * bits)])
                vectors.append((first, scale, offset))

        for nibble in range(8 // bits):
            with cgutils.for_range(builder, _I64(bits)) as word:
                quad = builder.add(builder.mul(group.index, _I64(QUADS)), word.index)
                for byte in range(4):
                    shift, weights = words([8 * byte + 4 * nibble] * isa.lanes), []
                    for first, scale, offset in vectors:
                        packed = builder.load(builder.gep(first, [word.index]), align=4)
                        step = builder.sitofp(
                            builder.and_(builder.lshr(packed, shift), mask), floats
                        )
                        weights.append(call(builder, "fmuladd", step, scale, offset))
                    k = builder.add(builder.mul(quad, _I64(4)), _I64(nibble * GROUP // 2 + byte))
                    yield k, weights


def _store(builder: ir.IRBuilder, vector: ir.Value, floats: ir.Value, place: ir.Value) -> None:
    target = builder.bitcast(builder.gep(floats, [place]), vector.type.as_pointer())
    builder.store(vector, target, align=4)
