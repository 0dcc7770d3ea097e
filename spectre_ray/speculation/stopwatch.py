"""Times the parts of a round."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Timing(NamedTuple):
    """The parts of a round."""

    late_s: float  # waiting for look-aheads
    repair_s: float  # waiting for the rolled-back rows' drafts
    pass_s: float


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._laps: list[float] = []

    def time(self, part: Callable[[T], R], argument: T) -> R:
        started = self._clock()
        result = part(argument)
        self._laps.append(self._clock() - started)
        return result

    @property
    def timing(self) -> Timing:
        return Timing(*self._laps)
