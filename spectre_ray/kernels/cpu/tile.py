"""Emits the inner loop of every matrix product as LLVM IR, shaped to an instruction set.

A tile multiplies a few fp32 rows by one or more panels. A panel is `isa.panel` columns stored
one `k` after another, in a format that its pointer's type tells:

    i32    bf16 pairs: column c in a word's low half, column c + lanes in its high half
    i16    fp16
    i8     int8, and after the last `k` an fp32 scale for each column
    float  fp32, which is also how the KV cache is stored

Each output is one chain of fused multiply-adds in order of `k`, whatever the tile's shape.
That is why a row's result does not depend on its batch.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from spectre_ray.kernels.isa import Isa

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()
_WIDER_TILES = {1: (4, 2), 2: (2,)}
"""Panels to take at once, by rows. One panel would leave too few sums to hide an add's latency."""


class Operands(NamedTuple):
    """`out (+)= x · panels`. Strides count elements.

    At each `k` the tile prefetches the byte that is `ahead + k · pace` past a panel's start.
    """

    x: ir.Value
    x_stride: ir.Value
    panels: ir.Value
    panel_stride: ir.Value
    out: ir.Value
    out_stride: ir.Value
    depth: ir.Value
    accumulate: ir.Value
    ahead: ir.Value
    pace: ir.Value


def emit_tiles(
    builder: ir.IRBuilder,
    isa: Isa,
    element: ir.Type,
    rows: ir.Value,
    panel_count: ir.Value,
    operands: Operands,
) -> ir.Value:
    """Emits a jump to the widest tile for `rows` and `panel_count`; returns the panels it took."""
    taken = cgutils.alloca_once_value(builder, _I64(1))
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for height in range(1, isa.tile_rows + 1):
        case = builder.append_basic_block(f"tile.rows{height}")
        switch.add_case(_I64(height), case)
        builder.position_at_end(case)
        for width in _WIDER_TILES.get(height, ()):
            with builder.if_then(builder.icmp_signed(">=", panel_count, _I64(width))):
                _emit_tile(builder, isa, element, height, width, operands)
                builder.store(_I64(width), taken)
                builder.branch(done)
        _emit_tile(builder, isa, element, height, 1, operands)
        builder.branch(done)
    builder.position_at_end(done)
    return builder.load(taken)


def _emit_tile(
    builder: ir.IRBuilder, isa: Isa, element: ir.Type, height: int, width: int, op: Operands
) -> None:
    vector = ir.VectorType(_F32, isa.lanes)

    def step(pointer: ir.Value, count: int, stride: ir.Value) -> ir.Value:
        return builder.gep(pointer, [builder.mul(_I64(count), stride)])

    outputs = {
        (row, column): builder.bitcast(
            step(step(op.out, row, op.out_stride), column, _I64(isa.lanes)), vector.as_pointer()
        )
        for row in range(height)
        for column in range(2 * width)
    }
    sums = {cell: cgutils.alloca_once(builder, vector) for cell in outputs}
    for total in sums.values():
        builder.store(vector([0.0] * isa.lanes), total)
    with builder.if_then(op.accumulate):
        for cell, total in sums.items():
            builder.store(builder.load(outputs[cell], align=4), total)

    with cgutils.for_range(builder, op.depth) as k:
        weights, ahead = [], builder.add(op.ahead, builder.mul(k.index, op.pace))
        for panel in (step(op.panels, index, op.panel_stride) for index in range(width)):
            prefetch(builder, panel, ahead)
            weights += load_columns(builder, isa, element, panel, k.index)
        for row in range(height):
            x = builder.load(builder.gep(step(op.x, row, op.x_stride), [k.index]))
            x = splat(builder, x, isa.lanes)
            for column, weight in enumerate(weights):
                total = sums[row, column]
                builder.store(call(builder, "fmuladd", x, weight, builder.load(total)), total)

    for (row, column), total in sums.items():
        result = builder.load(total)
        if element == _I8:
            end = step(step(op.panels, column // 2, op.panel_stride), isa.panel, op.depth)
            scales = builder.gep(builder.bitcast(end, vector.as_pointer()), [_I64(column % 2)])
            result = builder.fmul(result, builder.load(scales, align=4))
        builder.store(result, outputs[row, column], align=4)


def load_columns(
    builder: ir.IRBuilder, isa: Isa, element: ir.Type, panel: ir.Value, k: ir.Value
) -> list[ir.Value]:
    """One `k` of a panel, widened to two fp32 vectors."""
    vector = ir.VectorType(_F32, isa.lanes)
    start = builder.gep(panel, [builder.mul(k, _I64(isa.lanes if element == _I32 else isa.panel))])

    def load(kind: ir.Type, index: int) -> ir.Value:
        pointer = builder.bitcast(start, ir.VectorType(kind, isa.lanes).as_pointer())
        return builder.load(builder.gep(pointer, [_I64(index)]), align=2)

    if element == _I32:
        pairs = load(_I32, 0)
        low = builder.shl(pairs, pairs.type([16] * isa.lanes))
        high = builder.and_(pairs, pairs.type([-(1 << 16)] * isa.lanes))
        return [builder.bitcast(half, vector) for half in (low, high)]
    if element == _I16:
        return [builder.fpext(load(ir.HalfType(), half), vector) for half in (0, 1)]
    if element == _I8:
        return [builder.sitofp(load(_I8, half), vector) for half in (0, 1)]
    return [load(_F32, half) for half in (0, 1)]


def prefetch(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, to_nearest: bool = True
) -> None:
    """Into the first-level cache, or else only into the second."""
    ahead = builder.gep(builder.bitcast(pointer, _I8.as_pointer()), [offset])
    hints = _I32(0), _I32(2 + to_nearest), _I32(1)  # read, how close, data
    call_llvm(builder, "prefetch.p0", ir.VoidType(), ahead, *hints)


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_I32, lanes)([0] * lanes))


def call(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """Calls one of LLVM's elementwise functions on fp32 vectors."""
    kind = vectors[0].type
    return call_llvm(builder, f"{name}.v{kind.count}f32", kind, *vectors)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [each.type for each in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)
