"""A thread pool for kernels that never waits for a thread that has not started.

With OpenMP's barrier, a pass stalls whenever any thread loses its core, to Ray or to another
replica. Here the caller posts tasks on a board and starts on them itself; helpers claim what they
can. An idle helper yields its core for a moment, to bridge two kernels, and then sleeps on a pipe.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from spectre_ray.kernels.cpu.linking import emit_address, emit_call
from spectre_ray.kernels.cpu.simd import at, primitive
from spectre_ray.kernels.jit import compile_lock, kernel

Board: TypeAlias = NDArray[np.int64]

THREADS, _READ_END, _WRITE_END, _FUNCTION, _ARGUMENTS, _TASKS, _FAILED = range(7)
_UNCLAIMED, _FINISHED, _SLEEPERS, _BOARD_SIZE = 16, 32, 48, 64  # on cache lines of their own
_PATIENT_YIELDS = 1000  # about half a millisecond

_I64 = ir.IntType(64)
_TASK = ir.FunctionType(_I64, [_I64, _I64])  # (address of the arguments, task) -> failed
_CELL = types.CPointer(types.int64)

_peek = primitive(types.int64(_CELL), lambda b, cell: b.load_atomic(cell, "acquire", 8))
_add, _swap = (
    primitive(
        types.int64(_CELL, types.int64),
        lambda b, cell, value, operation=operation: b.atomic_rmw(operation, cell, value, "seq_cst"),
    )
    for operation in ("add", "xchg")
)
_call = primitive(
    types.int64(types.int64, types.int64, types.int64),
    lambda b, function, *arguments: b.call(b.inttoptr(function, _TASK.as_pointer()), arguments),
)
_yield = types.ExternalFunction("sched_yield", types.intc())
_sleep_us = types.ExternalFunction("usleep", types.intc(types.uintc))
_read = types.ExternalFunction("read", types.intp(types.intc, _CELL, types.intp))
_write = types.ExternalFunction("write", types.intp(types.intc, _CELL, types.intp))


class ThreadPool:
    """For one calling thread, which counts among `threads`."""

    def __init__(self, threads: int) -> None:
        self.board: Board = np.zeros(_BOARD_SIZE + threads, np.int64)  # the tail is pipe filler
        self.board[THREADS] = threads
        read_end, write_end = os.pipe()
        self.board[_READ_END], self.board[_WRITE_END] = read_end, write_end
        self._helpers = [
            threading.Thread(target=_help, args=(self.board,), name="kernel", daemon=True)
            for _ in range(threads - 1)
        ]
        weakref.finalize(self, _dismiss, self._helpers, read_end, write_end).atexit = False
        if self._helpers:
            with compile_lock():
                _help.compile((types.int64[::1],))  # type: ignore[attr-defined]
        for helper in self._helpers:
            helper.start()


def _dismiss(helpers: list[threading.Thread], read_end: int, write_end: int) -> None:
    os.close(write_end)
    for helper in helpers:
        helper.join()
    os.close(read_end)


@kernel
def _run_one(board: Board) -> bool:
    """Runs a task if one is unclaimed. Its poster waits for it, so its arguments stay valid."""
    if _peek(at(board, (_UNCLAIMED,))) <= 0:
        return False
    left = _add(at(board, (_UNCLAIMED,)), -1)
    if left <= 0:
        return False
    if _call(board[_FUNCTION], board[_ARGUMENTS], board[_TASKS] - left):
        board[_FAILED] = 1
    _add(at(board, (_FINISHED,)), 1)
    return True


@kernel
def _help(board: Board) -> None:
    while True:
        idle = 0
        while idle < _PATIENT_YIELDS:
            if _run_one(board):
                idle = 0
            else:
                idle += 1
                _yield()
        # A post just before this line wakes no one. That costs speed until the next, and no more.
        _add(at(board, (_SLEEPERS,)), 1)
        if _read(board[_READ_END], at(board, (_BOARD_SIZE,)), 1) == 0:
            return


@kernel
def run_all(board: Board, job: tuple[int, int], tasks: int) -> None:
    """Runs tasks 0 to `tasks` − 1 of a `job`, and returns when all are finished."""
    board[_FUNCTION], board[_ARGUMENTS] = job
    board[_TASKS], board[_FINISHED], board[_FAILED] = tasks, 0, 0
    _swap(at(board, (_UNCLAIMED,)), tasks)
    sleepers = _swap(at(board, (_SLEEPERS,)), 0)
    if sleepers:
        _write(board[_WRITE_END], at(board, (_BOARD_SIZE,)), sleepers)
    while _run_one(board):
        pass
    waited = 0
    while _peek(at(board, (_FINISHED,))) < tasks:
        waited += 1
        if waited < _PATIENT_YIELDS:
            _yield()
        else:
            _sleep_us(50)  # frees this core for the helper, which has probably lost its own
    if board[_FAILED]:
        raise MemoryError("a kernel could not allocate its scratch")


@kernel
def share_of(panels: int, shares: int, task: int) -> tuple[int, int]:
    """A task's first panel and its end. Cuts are even, so no wide tile is left with a lone one."""
    end = panels if task + 1 == shares else (task + 1) * panels // shares // 2 * 2
    return task * panels // shares // 2 * 2, end


def job_of(task: Any) -> Callable[..., tuple[int, int]]:
    """Makes `bind(arguments)`, the job whose tasks are `task(*arguments, index)`.

    `task` is a kernel that returns nothing. It is compiled or loaded when a job first needs it.
    The job does not keep arrays alive. Bind only the kernel's own arguments, and its result.
    """

    def bind(_: Any, arguments: Any) -> Any:
        signature = types.void(*map(types.unliteral, arguments), types.int64)

        def lower(context: Any, builder: ir.IRBuilder, outer: Any, values: Any) -> ir.Value:
            # The poster finds the task, so that a helper never needs Python.
            found = emit_address(context, builder, task, signature.args)
            whole = cgutils.make_anonymous_struct(builder, [found, values[0]])
            stored = cgutils.alloca_once_value(builder, whole)
            entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            address, index = entry.args
            job = inner.load(inner.inttoptr(address, stored.type))
            function, fields = cgutils.unpack_tuple(inner, job)
            unpacked = [*cgutils.unpack_tuple(inner, fields), index]
            status, _ = emit_call(context, inner, function, signature, unpacked)
            inner.ret(inner.zext(status.is_error, _I64))
            addresses = [builder.ptrtoint(pointer, _I64) for pointer in (entry, stored)]
            return context.make_tuple(builder, outer.return_type, addresses)

        return types.UniTuple(types.int64, 2)(arguments), lower

    bound: Callable[..., tuple[int, int]] = intrinsic(bind)
    return bound
