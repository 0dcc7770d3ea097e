"""Describes the machine that the benchmark client runs on."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct


class Machine(Struct, frozen=True):
    processor: str
    cores: int | None


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(_processor(), cores)


def _processor() -> str:
    # On Linux `platform.processor` gives the architecture at best.
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()
