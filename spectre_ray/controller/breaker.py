"""Stops a target from waiting on a drafter that keeps missing its deadlines."""

from enum import StrEnum


class BreakerState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    PROBING = "probing"  # drafting again, but one more miss reopens it


class Breaker:
    def __init__(self, max_misses: int, hold_rounds: int) -> None:
        self._max_misses = max_misses  # C_max
        self._hold_rounds = hold_rounds  # H
        self._misses = 0
        self._rounds_left = 0

    @property
    def state(self) -> BreakerState:
        if self._rounds_left:
            return BreakerState.OPEN
        return BreakerState.PROBING if self._misses >= self._max_misses else BreakerState.CLOSED

    def count_round(self) -> None:
        self._rounds_left = max(0, self._rounds_left - 1)

    def count_reply(self) -> None:
        self._misses = 0

    def count_miss(self) -> None:
        self._misses += 1
        if self._misses >= self._max_misses:
            self._rounds_left = self._hold_rounds
