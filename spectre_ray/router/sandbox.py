"""Runs a user's function in a process of its own, so that a fault in it harms nothing else."""

import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, Protocol

IMPORT_TIMEOUT_S, CALL_TIMEOUT_S = 30, 2
_LONGEST_CAUSE = 300


class Question(Protocol):
    def checked(self, answer: Any) -> Any:
        """In plain types. Raises if it is no answer to this."""


class Fault(NamedTuple):
    cause: str


class PolicyError(Exception):
    """The function has not answered, and its process has been ended."""


class Sandbox:
    def __init__(self, function: str) -> None:
        """`function` is `package.module:name`. The working directory is searched last."""
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, function, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(Path.cwd())])},
            )
        if fault := self._receive(IMPORT_TIMEOUT_S, "its import"):
            self.close()
            raise PolicyError(f"it cannot be imported: {fault.cause}")

    def ask(self, questions: Sequence[Question]) -> list[Any]:
        """An answer or a `Fault` for each."""
        try:
            self._pipe.send(questions)
        except OSError:
            self.close()
            raise PolicyError("its process has exited") from None
        return list(self._receive(CALL_TIMEOUT_S, "it"))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _receive(self, timeout_s: float, what: str) -> Any:
        try:
            if self._pipe.poll(timeout_s):
                return self._pipe.recv()
            cause = f"{what} took over {timeout_s:g} s"
        except (EOFError, OSError):
            cause = "its process has exited"
        self.close()
        raise PolicyError(cause)


def _fault(error: Exception) -> Fault:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = Path(frame.filename)
    is_theirs = (
        file.is_file() and file.parent != Path(__file__).parent and str(file) != pkgutil.__file__
    )
    where = f" ({file.name}, line {frame.lineno})" * is_theirs
    return Fault(f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE] + where)


def _serve(name: str, pipe: Connection) -> None:
    """The alarms end a function that spins after its router has died."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.alarm(2 * IMPORT_TIMEOUT_S)
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:
        return pipe.send(_fault(error))

    def answer(question: Question) -> Any:
        try:
            return question.checked(function(question))
        except Exception as error:
            return _fault(error)

    pipe.send(None)
    while True:
        signal.alarm(0)
        try:
            questions = pipe.recv()
        except EOFError:
            return None
        signal.alarm(2 * IMPORT_TIMEOUT_S)
        pipe.send(list(map(answer, questions)))


if __name__ == "__main__":
    from spectre_ray.router import sandbox  # so that a `Fault` is pickled under its own name

    sandbox._serve(sys.argv[1], Connection(int(sys.argv[2])))
