"""Foresees the asks that targets wait for, so that no own step is in their way."""

import statistics
from collections import defaultdict, deque

_GAPS_KEPT = 7
_LEAD_STEPS = 2  # a step's host time comes on top of it, and an ask may be early
PAUSE_STEPS = _LEAD_STEPS + 1
"""The longest pause, in own steps."""


class Rhythm:
    """A target that has got the drafts it waited for asks again one pass later."""

    def __init__(self) -> None:
        self._gaps_s: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_GAPS_KEPT))
        self._answered_at: dict[str, float] = {}  # until it asks again

    def answered(self, lease_id: str, now: float) -> None:
        self._answered_at[lease_id] = now

    def asked(self, lease_id: str, now: float) -> None:
        if lease_id in self._answered_at:
            self._gaps_s[lease_id].append(now - self._answered_at.pop(lease_id))

    def forget(self, lease_id: str) -> None:
        self._gaps_s.pop(lease_id, None)
        self._answered_at.pop(lease_id, None)

    def pause_s(self, now: float, step_s: float) -> float:
        """How long to wait for an ask rather than begin a step of `step_s`. Mostly 0."""
        waits_s = (
            answered_at + statistics.median_low(gaps_s) + step_s - now
            for lease_id, answered_at in self._answered_at.items()
            if (gaps_s := self._gaps_s[lease_id])
        )
        return min((each for each in waits_s if 0 < each < PAUSE_STEPS * step_s), default=0.0)
