"""Averages a replica's load over time."""

import math
from collections import deque

import numpy as np
from msgspec.structs import astuple

from spectre_ray.controller.effort import Effort
from spectre_ray.router.reports import SUSTAINED_S, USUAL_SPREAD, LatencyTarget, Load

_ANSWERS, _FEWEST_ANSWERS = 256, 32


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


class Rate:
    """An exponential average of how fast a total grows."""

    def __init__(self, now: float, memory_s: float = 1.0) -> None:
        self._meter, self._total, self._at = Meter(now, memory_s), 0.0, now

    def of(self, total: float, now: float) -> float:
        rate = (total - self._total) / max(now - self._at, 1e-9)
        self._total, self._at = total, now
        return self._meter.hold(rate, now)


class LoadMeter:
    """Turns a replica's running totals into its load, whether it is real or simulated."""

    def __init__(self, now: float) -> None:
        self._requests, self._lent, self._busy = Rate(now), Rate(now), Rate(now)
        self._sustained = Rate(now, SUSTAINED_S)
        self._effort = [Rate(now, SUSTAINED_S) for _ in Effort.__struct_fields__]
        self._token_s = deque[float](maxlen=_ANSWERS)
        self._request_s, self._asked_at = 0.0, now

    def note_answer(self, token_s: float) -> None:
        self._token_s.append(token_s)

    def measure(
        self,
        request_s: float,
        lent_s: float,
        own_s: float,
        effort: Effort,
        target: LatencyTarget | None,
        now: float,
    ) -> Load:
        rates = Effort(*(r.of(t, now) for r, t in zip(self._effort, astuple(effort), strict=True)))
        has_pace = min(rates.fixed_s, rates.tokens) > 1e-6
        if request_s > self._request_s:
            self._request_s, self._asked_at = request_s, now
        return Load(
            requests=self._requests.of(request_s, now),
            lent_share=self._lent.of(lent_s, now),
            sustained_requests=self._sustained.of(request_s, now),
            busy_share=self._busy.of(own_s + lent_s, now),
            idle_s=now - self._asked_at if request_s else None,
            work_share=rates.work_s,
            lone_token_s=rates.fixed_s / rates.tokens if has_pace else None,
            speed_up=rates.plain_s / rates.fixed_s if has_pace else 1.0,
            prefill_share=rates.prefill_s,
            prompts_per_s=rates.prompts,
            spread=self._spread(target),
        )

    def _spread(self, target: LatencyTarget | None) -> float:
        if not target or len(self._token_s) < _FEWEST_ANSWERS:
            return USUAL_SPREAD
        times_s = np.sort(self._token_s)
        return max(1.0, float(times_s[int((1 - target.miss) * len(times_s))] / times_s.mean()))
