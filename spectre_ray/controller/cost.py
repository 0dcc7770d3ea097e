"""Learns what a pass costs from the passes that happen anyway.

The cost is a base, a slope for each span of tokens, and terms for the context and for a drafter
that works meanwhile. A Kalman filter tracks them all, and lets them drift together as a machine's
speed does. Marginal costs are quoted a standard deviation low, and doubt grows where nothing is
measured: so what looks too dear is tried again now and then.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128, 256, 1024, 1 << 20])
_SLOPES = slice(1, len(_KNOTS))
_CONTEXT, _ATTENTION, _OVERLAP = range(len(_KNOTS), len(_KNOTS) + 3)
_OUTLIER_SIGMAS = 2.5
_AGEING = 0.003  # of the prior's spread is regained, squared, with each observation


class Work(NamedTuple):
    tokens: float
    context: int = 0  # tokens of KV that are read
    attention: int = 0  # pairs of a token and a token of its context
    overlap: float = 0.0  # draft steps that run meanwhile


class CostCurve:
    def __init__(self, noise: float) -> None:
        """`noise` is the relative scatter of one timing."""
        self._noise = noise
        self._terms = np.zeros(_OVERLAP + 1)
        self._prior = np.zeros((len(self._terms), len(self._terms)))
        self._covariance = self._prior.copy()
        self._least_s = 0.0

    def seconds(self, work: Work) -> float:
        """Zero until something has been observed."""
        return max(float(_features(work) @ self._terms), self._least_s)

    def token_seconds(self, after: int, count: int, context: float) -> list[float]:
        """What each of `count` more tokens adds to a pass of `after`, given each one's context."""
        low = np.maximum(self._terms - np.sqrt(self._covariance.diagonal()), 0)
        spans = np.searchsorted(_KNOTS, after + np.arange(count), side="right")
        costs: list[float] = (low[spans] + low[_ATTENTION] * context).tolist()
        return costs

    def overlap_seconds(self) -> tuple[float, float]:
        """What a draft step that runs beside a pass adds to it, and the standard deviation."""
        return float(self._terms[_OVERLAP]), float(self._covariance[_OVERLAP, _OVERLAP] ** 0.5)

    def expect_overlap(self, seconds: float, deviation: float) -> None:
        self._covariance[_OVERLAP, :] = self._covariance[:, _OVERLAP] = 0
        self._prior[_OVERLAP, _OVERLAP] = self._covariance[_OVERLAP, _OVERLAP] = deviation**2
        self._terms[_OVERLAP] = seconds

    def doubt(self) -> None:
        """Lets the next observation set the level of the whole curve."""
        self._covariance += np.outer(self._terms, self._terms)

    def observe(self, work: Work, seconds: float) -> None:
        if not self._least_s:
            self._begin(work, seconds)
        self._covariance += (self._noise / 3) ** 2 * np.outer(self._terms, self._terms)
        if (self._covariance.diagonal() <= 4 * self._prior.diagonal())[_SLOPES].all():
            self._covariance += _AGEING * self._prior

        features, expected_s = _features(work), self.seconds(work)
        spread = self._covariance @ features
        variance = features @ spread + (self._noise * expected_s) ** 2
        limit_s = _OUTLIER_SIGMAS * variance**0.5
        surprise_s = min(max(seconds - features @ self._terms, -limit_s), limit_s)
        self._terms += spread * (surprise_s / variance)
        self._covariance -= np.outer(spread, spread) / variance
        self._least_s = min(self._least_s, seconds / work.tokens) or self._least_s

    def _begin(self, work: Work, seconds: float) -> None:
        """The first timing gives the scale. Slopes begin at zero, each near the one before it."""
        base_s = max(seconds / (1 + work.tokens / 8), 1e-9)
        self._terms[0] = self._least_s = base_s
        spans = np.arange(1, len(_KNOTS))
        self._prior[_SLOPES, _SLOPES] = np.minimum.outer(spans, spans) * (0.04 * base_s) ** 2
        self._prior[_CONTEXT, _CONTEXT] = (1e-4 * base_s) ** 2
        self._prior[_ATTENTION, _ATTENTION] = (2e-5 * base_s) ** 2
        self._covariance = self._prior.copy()
        self._covariance[0, 0] = base_s**2


def _features(work: Work) -> NDArray[np.float64]:
    spans = np.clip(work.tokens, _KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]
    return np.array([1, *spans.tolist(), work.context, work.attention, work.overlap])
