"""Emits the inner loop of the products of int8 rows and 8-bit or 4-bit weights, as LLVM IR.

Both sides have a scale for each `GROUP` inputs. A panel is `isa.panel` columns, as two vectors. For
each group in turn it holds:

    each vector's weights, offset to be unsigned: a lane has a column's bytes for four inputs, and a
        byte of 4-bit weights has one of the group's first half, and above it one of the second
    a word for each lane: the two vectors' scales in bf16, the second in its high half

The rows are laid out as [groups, rows, ROW_WORDS]: a group's bytes, its fp32 scale, and its sum
times the weights' offset, negated. A group's products add up exactly, and groups are added in
order. So a row's result depends neither on its batch nor on the instruction that multiplies.

A checkpoint's own steps come with a `Scaling`. Their panel then has no word of scales, each column
has its own offset, and the rows are laid out for an offset of 1.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from spectre_ray.kernels.cpu.tile import call, call_llvm, load_columns, prefetch, splat
from spectre_ray.kernels.isa import Dot, Isa

GROUP = 32
QUADS = GROUP // 4
SCALE_WORD, OFFSET_WORD, ROW_WORDS = QUADS, QUADS + 1, QUADS + 2

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()
_FIRST_PANEL = _I64(0)
_CACHE_LINE, _PREFETCH_BYTES = 64, 4096


class IntegerOperands(NamedTuple):
    """`out += x · panel`. Strides count elements."""

    x: ir.Value
    x_stride: ir.Value  # between groups
    rows: ir.Value
    panel: ir.Value
    groups: ir.Value
    out: ir.Value
    out_stride: ir.Value


class Scaling(NamedTuple):
    """A panel's scales and zero points, where a checkpoint gives them."""

    scales: ir.Value  # a panel in one of `tile`'s formats
    zeros: ir.Value  # a byte for each of those
    index: ir.Value  # for each group, the `k` of its scales
    element: ir.Type  # of `scales`


def load_scaling(
    builder: ir.IRBuilder,
    isa: Isa,
    scaling: Scaling,
    group: ir.Value,
    half: int,
    skipped: ir.Value = _FIRST_PANEL,
) -> tuple[ir.Value, ir.Value]:
    """One vector's fp32 scales and int32 zero points, in the panel that is `skipped` scales on."""
    k = builder.add(skipped, builder.zext(builder.load(builder.gep(scaling.index, [group])), _I64))
    octets = builder.bitcast(scaling.zeros, ir.VectorType(_I8, isa.lanes).as_pointer())
    zeros = builder.load(builder.gep(octets, [builder.add(builder.add(k, k), _I64(half))]), align=1)
    scales = load_columns(builder, isa, scaling.element, scaling.scales, k)[half]
    return scales, builder.zext(zeros, ir.VectorType(_I32, isa.lanes))


def group_bytes(bits: int) -> int:
    """For each column."""
    return GROUP * bits // 8 + 2


def emit_panel(
    builder: ir.IRBuilder, isa: Isa, bits: int, op: IntegerOperands, scaling: Scaling | None
) -> None:
    """A group's weights stay in registers while all the rows pass over them."""
    size = (GROUP * bits // 8 if scaling else group_bytes(bits)) * isa.panel
    panel = builder.bitcast(op.panel, _I8.as_pointer())
    has_room = isa.lanes == 16 and (bits == 4 or isa.dot is Dot.QUADS)  # in 32 registers
    with cgutils.for_range(builder, op.groups) as group:
        start = builder.gep(panel, [builder.mul(group.index, _I64(size))])
        x = builder.gep(op.x, [builder.mul(group.index, op.x_stride)])
        for line in range(0, size, _CACHE_LINE):
            if isa.has_amx:  # those Xeons read a seventh faster if a line comes in two stages
                prefetch(builder, start, _I64(2 * _PREFETCH_BYTES + line), to_nearest=False)
                prefetch(builder, start, _I64(_PREFETCH_BYTES // 2 + line))
            else:
                prefetch(builder, start, _I64(_PREFETCH_BYTES + line))
        for halves in [(0, 1)] if has_room else [(0,), (1,)]:
            columns = {}
            for half in halves:
                own = load_scaling(builder, isa, scaling, group.index, half) if scaling else None
                columns[half] = _load_group(builder, isa, bits, start, half, own)
            # Several rows at once, since one row's sum is a chain of slow instructions.
            done = _I64(0)
            for height in (4, 2, 1) if isa.dot is Dot.QUADS else (1,):
                count = builder.udiv(builder.sub(op.rows, done), _I64(height))
                with cgutils.for_range(builder, count) as block:
                    top = builder.add(done, builder.mul(block.index, _I64(height)))
                    rows = [builder.add(top, _I64(row)) for row in range(height)]
                    _emit_rows(builder, isa, columns, x, rows, op)
                done = builder.add(done, builder.mul(count, _I64(height)))


class _Columns(NamedTuple):
    """One vector's, in one group."""

    planes: list[list[ir.Value]]  # by quad: whole bytes, or else their low and high four bits
    scales: ir.Value
    zeros: ir.Value | None = None


def _load_group(
    builder: ir.IRBuilder,
    isa: Isa,
    bits: int,
    start: ir.Value,
    half: int,
    own: tuple[ir.Value, ir.Value] | None,
) -> _Columns:
    words, stored = ir.VectorType(_I32, isa.lanes), QUADS * bits // 8
    pointer = builder.bitcast(start, words.as_pointer())

    def load(index: int) -> ir.Value:
        return builder.load(builder.gep(pointer, [_I64(index)]), align=4)

    def constant(value: int) -> ir.Value:
        return words([value] * isa.lanes)

    packed = [load(index) for index in range(half * stored, (half + 1) * stored)]
    planes = [packed]
    if bits == 4 or isa.dot is Dot.PAIRS:
        mask = constant(0x0F0F0F0F)
        low = [builder.and_(each, mask) for each in packed]
        high = [builder.and_(builder.lshr(each, constant(4)), mask) for each in packed]
        planes = [low + high] if bits == 4 else [low, high]
    if own:
        return _Columns(planes, *own)
    pairs = load(2 * stored)
    scales = builder.and_(pairs, constant(-(1 << 16))) if half else builder.shl(pairs, constant(16))
    return _Columns(planes, builder.bitcast(scales, ir.VectorType(_F32, isa.lanes)))


def _emit_rows(
    builder: ir.IRBuilder,
    isa: Isa,
    columns: dict[int, _Columns],
    x: ir.Value,
    rows: Sequence[ir.Value],
    op: IntegerOperands,
) -> None:
    floats = ir.VectorType(_F32, isa.lanes)
    inputs = [builder.gep(x, [builder.mul(row, _I64(ROW_WORDS))]) for row in rows]

    def word(row: int, index: int) -> ir.Value:
        return splat(builder, builder.load(builder.gep(inputs[row], [_I64(index)])), isa.lanes)

    cells = [(row, half) for row in range(len(rows)) for half in columns]
    sums = {(row, half): word(row, OFFSET_WORD) for row, half in cells}
    for row, half in cells:
        if (zeros := columns[half].zeros) is not None:
            sums[row, half] = builder.mul(sums[row, half], zeros)
    if isa.dot is Dot.PAIRS:
        for row, half in cells:
            quads = [word(row, quad) for quad in range(QUADS)]
            for index, plane in enumerate(columns[half].planes):
                part = _dot_pairs(builder, plane, quads, factor=16**index)
                sums[row, half] = builder.add(sums[row, half], part)
    else:
        dot = _dot_quads if isa.dot is Dot.QUADS else _dot_portably
        for quad in range(QUADS):
            for row, half in cells:
                weights = columns[half].planes[0][quad]
                sums[row, half] = dot(builder, sums[row, half], weights, word(row, quad))

    scales = [builder.bitcast(word(row, SCALE_WORD), floats) for row in range(len(rows))]
    for (row, half), total in sums.items():
        place = builder.add(builder.mul(rows[row], op.out_stride), _I64(half * isa.lanes))
        out = builder.bitcast(builder.gep(op.out, [place]), floats.as_pointer())
        scale, before = builder.fmul(scales[row], columns[half].scales), builder.load(out, align=4)
        builder.store(
            call(builder, "fmuladd", builder.sitofp(total, floats), scale, before), out, 4
        )


def _dot_quads(builder: ir.IRBuilder, total: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.type.count}"
    return call_llvm(builder, name, total.type, total, weights, x)


def _dot_pairs(
    builder: ir.IRBuilder, weights: list[ir.Value], quads: list[ir.Value], factor: int
) -> ir.Value:
    """With weights of four bits a whole group fits in 16: 15 · 127 · 16 is below 2¹⁵."""
    words = quads[0].type
    octets, shorts = ir.VectorType(_I8, 4 * words.count), ir.VectorType(_I16, 2 * words.count)
    names = ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd")
    if words.count == 16:
        names = ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512")
    products = (
        call_llvm(builder, names[0], shorts, builder.bitcast(w, octets), builder.bitcast(x, octets))
        for w, x in zip(weights, quads, strict=True)
    )
    return call_llvm(
        builder, names[1], words, reduce(builder.add, products), shorts([factor] * shorts.count)
    )


def _dot_portably(
    builder: ir.IRBuilder, total: ir.Value, weights: ir.Value, x: ir.Value
) -> ir.Value:
    def constant(value: int) -> ir.Value:
        return total.type([value] * total.type.count)

    for shift in range(0, 32, 8):
        unsigned = builder.and_(builder.lshr(weights, constant(shift)), constant(0xFF))
        signed = builder.ashr(builder.shl(x, constant(24 - shift)), constant(24))
        total = builder.add(total, builder.mul(unsigned, signed))
    return total
