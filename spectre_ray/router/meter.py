"""Averages a replica's load over time."""

import math

_TIME_CONSTANT_S = 1.0


class Meter:
    """An exponential average of a level that changes in steps."""

    def __init__(self, now: float) -> None:
        self._mean = 0.0
        self._at = now

    def hold(self, level: float, now: float) -> float:
        """Records that the level has been `level` since the last call, and returns the mean."""
        kept = math.exp((self._at - now) / _TIME_CONSTANT_S)
        self._mean, self._at = kept * self._mean + (1 - kept) * level, now
        return self._mean
