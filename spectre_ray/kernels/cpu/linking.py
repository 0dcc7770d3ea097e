"""Lets one kernel call another by its address, so that the other is compiled only once.

An ordinary call copies the callee into its caller, where LLVM optimises it and emits it again. That
suits a small function. For a tile it costs seconds in every caller, and in each of theirs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload


def by_address(callee: Any) -> Callable[[tuple[Any, ...]], Any]:
    """Makes `call(arguments)`, which is `callee(*arguments)` for use in kernels."""

    def call(_: Any, arguments: Any) -> Any:
        kinds = tuple(map(types.unliteral, arguments))
        signature = _compiled(callee, kinds).signature

        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
            address = emit_address(context, builder, callee, kinds)
            unpacked = cgutils.unpack_tuple(builder, values[0])
            status, result = emit_call(context, builder, address, signature, unpacked)
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return signature.return_type(arguments), lower

    made: Callable[[tuple[Any, ...]], Any] = intrinsic(call)
    return made


def overloaded(for_arrays: Callable[..., Any], for_records: Callable[..., Any]) -> Any:
    """One name for two kernels. The second is taken if an argument is a named tuple."""

    def call(*arguments: Any) -> Any:
        has_record = any(hasattr(each, "_fields") for each in arguments)
        return (for_records if has_record else for_arrays)(*arguments)

    def choose(*arguments: Any) -> Callable[..., Any]:
        has_record = any(isinstance(each, types.BaseNamedTuple) for each in arguments)
        chosen = by_address(for_records if has_record else for_arrays)
        return lambda *arguments: chosen(arguments)

    overload(call, strict=False)(choose)  # the lambda has no annotations
    return call


def emit_address(
    context: Any, builder: ir.IRBuilder, callee: Any, kinds: tuple[Any, ...]
) -> ir.Value:
    """The address of a kernel at the top level of its module, for arguments of those types.

    Code that is kept on disk cannot hold an address, so it asks Python the first time that it runs.
    """
    known = cgutils.add_global_variable(builder.module, cgutils.voidptr_t, "address")
    known.linkage, known.initializer = "internal", cgutils.voidptr_t(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        ask = partial(_address, callee.__module__, callee.__name__, kinds)
        function = python.unserialize(python.serialize_object(ask))
        answer = python.call_function_objargs(function, ())
        python.decref(function)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, answer)):
            python.gil_release(gil)
            context.call_conv.return_exc(builder)
        builder.store(python.long_as_voidptr(answer), known)
        python.decref(answer)
        python.gil_release(gil)
    return builder.load(known)


def emit_call(
    context: Any, builder: ir.IRBuilder, address: ir.Value, signature: Any, values: Sequence[Any]
) -> tuple[Any, ir.Value]:
    """Returns the call's status, and its result."""
    kinds = signature.return_type, signature.args
    function = builder.bitcast(address, context.call_conv.get_function_type(*kinds).as_pointer())
    status, result = context.call_conv.call_function(builder, function, *kinds, values)
    return status, result


def _compiled(callee: Any, kinds: tuple[Any, ...]) -> Any:
    callee.compile(kinds)
    return callee.overloads[kinds]


def _address(module: str, name: str, kinds: tuple[Any, ...]) -> int:
    compiled = _compiled(getattr(import_module(module), name), kinds)
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
