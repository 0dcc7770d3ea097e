"""Teaches Numba pointers, a 16-lane fp32 vector and the tile, so kernels can be plain Python.

The vector is 16 lanes on every host (LLVM splits it), so sums round alike on all of them.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from spectre_ray.kernels.cpu import integer_tile, quantized_tile, tile
from spectre_ray.kernels.isa import HOST

LANES = 16
Pointer: TypeAlias = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float32x16")
_POINTER = types.CPointer(types.float32)
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def primitive(signature: Any, emit: Callable[..., ir.Value | None]) -> Any:
    """A function of fixed signature, for use in kernels; `emit(builder, *arguments)` is its IR."""

    def name() -> None:
        raise TypeError("SIMD primitives exist only inside kernels")

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    typers = (lambda a: signature, lambda a, b: signature, lambda a, b, c: signature)
    type_callable(name)(lambda context: typers[len(signature.args) - 1])
    lower_builtin(name, *signature.args)(lower)
    return name


def _operator(symbol: Any, emit: Callable[..., ir.Value]) -> None:
    type_callable(symbol)(lambda context: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(symbol, _VECTOR, _VECTOR)(lambda context, builder, _, both: emit(builder, *both))


def _fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for shift in (8, 4, 2, 1):
        order = _INTS([(lane + shift) % LANES for lane in range(LANES)])
        vector = combine(builder, vector, builder.shuffle_vector(vector, vector, order))
    return builder.extract_element(vector, ir.IntType(32)(0))


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """exp(x) = 2ⁿ·exp(r) with |r| ≤ ln(2)/2, to about one unit in the last place."""

    def constant(value: float) -> ir.Value:
        return _FLOATS([value] * LANES)

    # Flushing to zero well above the denormals keeps later products out of their slow path.
    vanishes = builder.fcmp_ordered("<", x, constant(-60.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    n = tile.call(builder, "rint", builder.fmul(x, constant(1.4426950408889634)))
    r = tile.call(builder, "fmuladd", n, constant(-0.693359375), x)  # ln(2), in two parts
    r = tile.call(builder, "fmuladd", n, constant(2.1219444005469057e-4), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = tile.call(builder, "fmuladd", series, r, constant(1 / factorial))
    exponent = builder.add(builder.fptosi(n, _INTS), _INTS([127] * LANES))
    scale = builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), _FLOATS)
    return builder.select(vanishes, constant(0.0), builder.fmul(series, scale))


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, _FLOATS.as_pointer())


def _store_bytes(builder: ir.IRBuilder, pointer: ir.Value, whole: ir.Value) -> None:
    octets = ir.VectorType(ir.IntType(8), LANES)
    narrow = builder.trunc(builder.fptosi(whole, _INTS), octets)
    builder.store(narrow, builder.bitcast(pointer, octets.as_pointer()), align=4)


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)

advance = primitive(_POINTER(_POINTER, types.int64), lambda b, p, count: b.gep(p, [count]))
load = primitive(_VECTOR(_POINTER), lambda b, p: b.load(_vector_at(b, p), align=4))
store = primitive(
    types.void(_POINTER, _VECTOR), lambda b, p, v: b.store(v, _vector_at(b, p), align=4)
)
splat = primitive(_VECTOR(types.float32), lambda b, x: tile.splat(b, x, LANES))
exp = primitive(_VECTOR(_VECTOR), _exp)
rint = primitive(_VECTOR(_VECTOR), lambda b, v: tile.call(b, "rint", v))
store_bytes = primitive(types.void(types.CPointer(types.int32), _VECTOR), _store_bytes)
maximum = primitive(_VECTOR(_VECTOR, _VECTOR), _larger)
lane_max = primitive(types.float32(_VECTOR), lambda b, v: _fold(b, v, _larger))
lane_sum = primitive(types.float32(_VECTOR), lambda b, v: _fold(b, v, ir.IRBuilder.fadd))


def _at(_: Any, array: Any, index: Any) -> Any:
    """`at(array, index)`: the address of an element, with omitted trailing indices zero.

    A pointer does not keep its array alive, so take one only into a kernel's own argument.
    """

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        given = cgutils.unpack_tuple(builder, arguments[1])
        indices = [
            context.cast(builder, value, kind, types.intp)
            for value, kind in zip(given, index, strict=True)
        ]
        indices += [cgutils.intp_t(0)] * (array.ndim - len(indices))
        data = context.make_array(array)(context, builder, arguments[0])
        return cgutils.get_item_pointer(context, builder, array, data, indices)

    return types.CPointer(array.dtype)(array, index), lower


def _run_tile(_: Any, rows: Any, panel_count: Any, operands: Any) -> Any:
    """`run_tile(rows, panel_count, operands)`: see `tile.emit_tiles` and `tile.Operands`."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        element = context.get_value_type(operands[2].dtype)
        values = tile.Operands(*cgutils.unpack_tuple(builder, arguments[2]))
        return tile.emit_tiles(builder, HOST, element, arguments[0], arguments[1], values)

    return types.int64(types.int64, types.int64, operands), lower


def _panel_loop(emit: Callable[..., None], kind: Callable[..., Any]) -> Any:
    """`loop(bits, operands, scaling)`, for 4 or 8 bits. `scaling` is three pointers, or None."""

    def loop(_: Any, bits: Any, operands: Any, scaling: Any) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
            values, own = kind(*cgutils.unpack_tuple(builder, arguments[1])), None
            if scaling != types.none:
                scales, zeros, index = cgutils.unpack_tuple(builder, arguments[2])
                element = context.get_value_type(scaling[0].dtype)
                own = integer_tile.Scaling(scales, zeros, index, element)
            is_narrow = builder.icmp_signed("==", arguments[0], arguments[0].type(4))
            with builder.if_else(is_narrow) as branches:
                for width, branch in zip((4, 8), branches, strict=True):
                    with branch:
                        emit(builder, HOST, width, values, own)
            return context.get_dummy_value()

        return types.void(types.int64, operands, scaling), lower

    return intrinsic(loop)


run_panel = _panel_loop(integer_tile.emit_panel, integer_tile.IntegerOperands)
widen = _panel_loop(quantized_tile.emit_widening, quantized_tile.Widening)
run_quantized_tile = _panel_loop(quantized_tile.emit_product, quantized_tile.Product)
at: Any = intrinsic(_at)
run_tile: Any = intrinsic(_run_tile)
