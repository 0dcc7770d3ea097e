"""How long a target waits for a drafter, and when it stops asking one that keeps being late."""

from enum import StrEnum

IDLE_ROUND_S = 0.1
"""An idle target runs no rounds, so this much idle time counts as one against an open breaker."""


class BreakerState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    PROBING = "probing"  # drafting again, but one more miss reopens it


class Breaker:
    def __init__(self, max_misses: int, hold_rounds: int) -> None:
        self.missed_deadlines = self.trips = 0  # over its life
        self.max_misses = max_misses  # C_max
        self.hold_rounds = hold_rounds  # H
        self._misses = 0
        self._rounds_left = 0.0
        self._last_miss = ""

    @property
    def state(self) -> BreakerState:
        if self._rounds_left:
            return BreakerState.OPEN
        return BreakerState.PROBING if self._misses >= self.max_misses else BreakerState.CLOSED

    @property
    def cause(self) -> str | None:
        """Unless it is closed."""
        if self.state is BreakerState.CLOSED:
            return None
        misses = f"{self._misses} deadlines in a row" if self._misses > 1 else "a deadline"
        return f"the drafter missed {misses} ({self._last_miss})"

    def count_round(self) -> None:
        self._rounds_left = max(0, self._rounds_left - 1)

    def count_idle(self, seconds: float) -> None:
        self._rounds_left = max(0, self._rounds_left - seconds / IDLE_ROUND_S)

    def count_reply(self) -> None:
        self._misses = 0

    def count_miss(self, how: str) -> None:
        self._last_miss = how
        self._misses += 1
        self.missed_deadlines += 1
        if self._misses >= self.max_misses:
            self.trips += 1
            self._rounds_left = self.hold_rounds


def grace_s(pass_s: float) -> float:
    """The delay that is put down to chance. Its floor allows for a process losing its core."""
    return min(max(2 * pass_s, 0.03), 0.2)


def patience_s(expected_s: float | None, pass_s: float) -> float:
    """A few times what a reply is expected to take, but never much more than a pass.

    A round waits at most twice, once behind the pass before it. So a silent drafter stretches the
    gap between two tokens to two passes and twice the grace, at worst.
    """
    grace = grace_s(pass_s)
    return pass_s + grace if expected_s is None else min(pass_s + grace, 4 * expected_s + grace / 2)
