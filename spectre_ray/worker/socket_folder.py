"""A private folder for an engine's IPC sockets, which does not outlast its owner for long."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "spectre-ipc-"
_MAX_PARENT_CHARS = 60  # a Unix socket's whole path must fit in about 100


class SocketFolder:
    def __init__(self) -> None:
        sweep()
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent())
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def sweep() -> None:
    """Removes those whose owner was killed together with its engine, leaving none to tidy up."""
    for folder in _parent().glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if any(folder.iterdir()):  # an empty one may be about to be locked
                stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _parent() -> Path:
    usual = tempfile.gettempdir()
    return Path(usual if len(usual) <= _MAX_PARENT_CHARS else "/tmp")
