"""Averages a replica's load over time."""

import math


class Meter:
    """An exponential average of a level that changes in steps."""

    def __init__(self, now: float, memory_s: float = 1.0) -> None:
        self._memory_s = memory_s
        self._mean = 0.0
        self._at = now

    def hold(self, level: float, now: float) -> float:
        """Records that the level has been `level` since the last call, and returns the mean."""
        kept = math.exp((self._at - now) / self._memory_s)
        self._mean, self._at = kept * self._mean + (1 - kept) * level, now
        return self._mean
