"""The process that `grammar_check` starts. A request waits for it, so it imports little."""

import contextlib
import json
import re
import resource
import sys
import threading

from llguidance import LLMatcher

_CPU_S = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # well below what the engine's compiler thread has


def cause_of(fault: str) -> str:
    """The compiler's message on one short line, without its quotation of our grammar."""
    message = re.split(r"\n *\d+ \| ", fault, maxsplit=1)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", message).split())
    return cause if len(cause) <= 300 else f"{cause[:150]} ... {cause[-150:]}"


def _check() -> None:
    faults = map(LLMatcher.validate_grammar, json.load(sys.stdin))
    print(json.dumps([cause_of(fault) for fault in faults]))


def _main() -> None:
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, _CPU_S),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
    ):
        with contextlib.suppress(ValueError, OSError):  # not every system has each
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_check).start()


if __name__ == "__main__":
    _main()
