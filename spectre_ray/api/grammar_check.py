"""Tries a client's grammar in a throwaway process, before an engine sees it.

The compiler is native code: a long chain of `$ref`s overflows its stack and kills its process.
"""

import asyncio
import contextlib
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_TIMEOUT_S = 60
_CPU_S = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # well below what the engine's compiler thread has
_REMEMBERED = 32

_waiters = ThreadPoolExecutor(2)  # their own threads, so that checks hold up no tokenising
_faults: dict[str, str] = {}  # by grammar, the most lately used last


async def grammar_fault(grammar: str) -> str:
    """Why the grammar cannot be used, or nothing. Raises `TimeoutError` on a starved machine."""
    if (fault := _faults.pop(grammar, None)) is None:
        fault = await asyncio.get_running_loop().run_in_executor(_waiters, _try, grammar)
    _faults[grammar] = fault
    if len(_faults) > _REMEMBERED:
        del _faults[next(iter(_faults))]
    return fault


def _try(grammar: str) -> str:
    command = [sys.executable, "-P", __file__]
    try:
        run = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"the schema could not be checked within {_TIMEOUT_S} s") from None
    return "it is too deep or too complex" if run.returncode else run.stdout.decode()


def _check() -> None:
    from llguidance import LLMatcher

    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, _CPU_S),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
    ):
        with contextlib.suppress(ValueError, OSError):  # not every system has each
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(LLMatcher.validate_grammar, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())


if __name__ == "__main__":
    _check()
