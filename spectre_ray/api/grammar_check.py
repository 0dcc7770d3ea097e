"""Tries a client's grammar in a throwaway process, before an engine sees it.

The compiler is native code: a long chain of `$ref`s overflows its stack and kills its process.
"""

import asyncio
import hashlib
import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from spectre_ray.api import grammar_process

_TIMEOUT_S = 60
_REMEMBERED = 256

_waiters = ThreadPoolExecutor(2)  # their own threads, so that checks hold up no tokenising
_faults: dict[bytes, list[str]] = {}  # by the grammars' digest, the most lately used last
_turns = WeakValueDictionary[str, asyncio.Lock]()


async def grammar_faults(*grammars: str, cache_salt: bytes = b"", tenant: str = "") -> list[str]:
    """Why each cannot be used, or nothing. Raises `TimeoutError` on a starved machine.

    A tenant has one check under way at most, so its flood holds up no other's.
    """
    given = json.dumps([cache_salt.hex(), *grammars]).encode()  # or timing would tell of others'
    if (key := hashlib.sha256(given).digest()) not in _faults:
        async with _turns.setdefault(tenant, asyncio.Lock()):
            if key not in _faults:
                loop = asyncio.get_running_loop()
                _faults[key] = await loop.run_in_executor(_waiters, _try, grammars)
    faults = _faults.pop(key)
    _faults[key] = faults
    if len(_faults) > _REMEMBERED:
        del _faults[next(iter(_faults))]
    return faults


def _try(grammars: Sequence[str]) -> list[str]:
    command, given = [sys.executable, "-P", grammar_process.__file__], json.dumps(grammars).encode()
    try:
        run = subprocess.run(command, input=given, capture_output=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"the schema could not be checked within {_TIMEOUT_S} s") from None
    if run.returncode or not run.stdout:
        return ["it is too deep or too complex"] * len(grammars)
    return list(json.loads(run.stdout))
