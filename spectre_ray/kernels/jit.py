"""Compiles kernels with Numba, and keeps the machine code on disk."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock

from spectre_ray.kernels.interface import KernelCacheError
from spectre_ray.kernels.isa import HOST

Function = TypeVar("Function", bound=Callable[..., Any])

_FOLDER_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def _cache_folder() -> Path:
    # Numba notices a change only in a function's own file, and our kernels inline one another
    # across files. So the folder's name covers all their sources, and the tile's shape.
    digest = hashlib.sha256(repr(HOST).encode())
    here = Path(__file__).parent
    for source in sorted(
        [*here.glob("cpu/*.py"), here / "noise.py", here / "batch.py", Path(__file__)]
    ):
        digest.update(source.read_bytes())
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spectre-ray"
    return Path(os.environ.get("NUMBA_CACHE_DIR") or default) / f"kernels-{digest.hexdigest()[:16]}"


_CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    # No fastmath: every sum keeps its written order, which is what makes answers exact.
    jit = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    outer, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE_FOLDER)
    try:
        return cast(Function, jit(function))
    finally:
        numba.config.CACHE_DIR = outer


@contextmanager
def compile_lock() -> Iterator[None]:
    """Held during warm-up, so that one replica compiles and the others load its work."""
    try:
        _CACHE_FOLDER.mkdir(parents=True, exist_ok=True)
        with FileLock(_CACHE_FOLDER / "lock", timeout=900):
            yield
    except OSError as error:
        if error.errno not in _FOLDER_FAULTS:
            raise
        raise KernelCacheError(
            f"cannot keep compiled kernels in {_CACHE_FOLDER} ({error.strerror}); "
            "set NUMBA_CACHE_DIR to a writable folder with room"
        ) from error
