"""What every measurement needs: its machine, a fair order of arms, and sound statistics."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray
from scipy.special import stdtrit

TimedTokens = tuple[int, float]  # tokens, and the seconds they took

_Array = NDArray[np.float64]
_T = TypeVar("_T")
_Key = TypeVar("_Key")
_Counts = TypeVar("_Counts", bound=Struct)


class Machine(Struct, frozen=True):
    processor: str
    cores: int | None


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError):  # on Linux, `platform.processor` gives the architecture at best
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return Machine(found[1].strip(), cores)
    return Machine(platform.processor() or platform.machine(), cores)


def rotated(arms: Sequence[_T], turn: int) -> list[_T]:
    """Each goes first in its turn, so that drift in the machine favours none."""
    first = turn % len(arms)
    return [*arms[first:], *arms[:first]]


def grouped(items: Iterable[_T], key: Callable[[_T], _Key]) -> defaultdict[_Key, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def ratio(top: float | None, bottom: float | None) -> float | None:
    """A figure that cannot be computed is None, never zero or infinity."""
    return top / bottom if top is not None and bottom else None


def percentiles(values: Iterable[float | None]) -> Percentiles | None:
    known = [value for value in values if value is not None]
    return Percentiles(*np.percentile(known, [50, 90, 99]).tolist()) if known else None


def p90(spread: Percentiles | None) -> float | None:
    return spread.p90 if spread else None


def summed(kind: type[_Counts], parts: Iterable[_Counts | None]) -> _Counts:
    """Field by field."""
    columns = zip(*(structs.astuple(part) for part in parts if part), strict=True)
    return kind(*map(sum, columns))


def speed_up_interval(
    base: Sequence[TimedTokens], other: Sequence[TimedTokens], picked_from: int = 1
) -> tuple[float, float] | None:
    """Of `other`'s speed over `base`'s. They are paired, so a wave slow on both does not widen it.

    If `base` is the fastest of several arms on these same samples, it is `picked_from` so many.
    """
    pairs = np.array([(*a, *b) for a, b in zip(base, other, strict=True) if any((*a, *b))])
    if len(pairs) < 2 or (np.count_nonzero(pairs, axis=0) < 2).any():
        return None
    ends = _jackknife(pairs, lambda sums: np.log(sums) @ [-1, 1, 1, -1], 0.05 / picked_from)
    low, high = np.exp(ends).tolist()
    return low, high


def mean_interval(groups: Sequence[tuple[float, int]]) -> tuple[float, float] | None:
    """Of a mean, from the (sum, count) of each group. Only the groups need be independent."""
    if len(groups) < 2:
        return None
    return _jackknife(np.array(groups), lambda sums: sums[..., 0] / sums[..., 1], 0.05)


def spell(interval: tuple[float, float] | None, style: str) -> str:
    if interval is None:
        return "(no interval from one sample)"
    return f"({interval[0]:{style}} to {interval[1]:{style}})"


def _jackknife(
    samples: _Array, statistic: Callable[[_Array], _Array], miss: float
) -> tuple[float, float]:
    """For a function of the columns' sums, from how it moves as each sample is left out.

    With Student's t it holds from two samples up, where a bootstrap's interval is far too narrow.
    """
    sums = samples.sum(axis=0)
    value = float(statistic(sums))
    # The textbook factor of (n - 1) / n would make it too narrow where a few samples weigh most.
    error = float(np.linalg.norm(statistic(sums - samples) - value))
    reach = float(stdtrit(len(samples) - 1, 1 - miss / 2)) * error
    return value - reach, value + reach
