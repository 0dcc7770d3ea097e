"""Tries a client's grammar in a throwaway process, before an engine sees it.

The compiler is native code: a long chain of `$ref`s overflows its stack and kills its process.
"""

import contextlib
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

_TIMEOUT_S = 60
_CPU_S = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # well below what the engine's compiler thread has
_at_once = threading.Semaphore(2)


@lru_cache(maxsize=32)
def grammar_fault(grammar: str) -> str:
    """Why the grammar cannot be used, or nothing."""
    command = [sys.executable, "-P", __file__]
    with _at_once:
        run = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TIMEOUT_S
        )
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
