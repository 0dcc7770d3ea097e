"""Learns what a pass costs from the passes that happen anyway.

Its time is a curve over its tokens, straight between fixed sizes, plus terms for its context. The
curve starts as a roofline: flat while weights are being read, and then in proportion to the tokens.
A plain pass and a prefill scale that, and passes in between bend it to what the device really does.
All of it is linear in its terms, so a Kalman filter fits them and cannot settle on a false shape.
"""

import math
from typing import Any

import numpy as np

from spectre_ray.engine.plan import Shape
from spectre_ray.engine.slots import Reals

PASS_NOISE, STEP_NOISE = 0.08, 0.25
DISTURBED_TRUST = 0.3  # in a pass that had other work beside it, for who knows how long

_SIZES = np.array(sorted({round(2 ** (step / 2)) for step in range(31)}), np.float64)
_WIDTHS = np.diff(_SIZES)
# The terms: a pass of one token, a token's seconds between each two sizes, and these.
_SLOPES, _CONTEXT, _ATTENTION, _DRAG = slice(1, -3), -3, -2, -1

_BEND = 0.05  # of a pass, by which each stretch of the curve may be expected to differ
_LIKENESS = 0.7  # of neighbouring stretches' errors
_WANDER = 0.005  # of a term's first deviation, with each timing
_LEAST_NOISE, _NOISE_MEMORY = 0.015, 16
_OUTLIER_SIGMAS = 2.5
_SHORTEST_S = 1e-7


class CostCurve:
    def __init__(self, noise: float, free_tokens: int, context_share: float | None = None) -> None:
        """`noise` is a timing's relative scatter at most, and `free_tokens` a guess at the knee.

        `context_share` is a guess at the share of a pass that each token of KV adds.
        """
        self.is_measured = False
        self._noise = self._most_noise = noise
        self._free_tokens = free_tokens
        self._terms, self._covariance = _roofline(free_tokens, context_share)
        self._first_variances = self._covariance.diagonal().copy()

    def seconds(self, shape: Shape) -> Any:
        """The shape's fields may be arrays, to price many passes at once."""
        terms = self._terms
        at_sizes = terms[0] + np.append(0, (terms[_SLOPES] * _WIDTHS).cumsum())
        for_context = terms[_CONTEXT] * shape.context + terms[_ATTENTION] * shape.attention
        seconds = np.interp(shape.tokens, _SIZES, at_sizes) + for_context
        return seconds if np.ndim(seconds) else float(seconds)

    def token_seconds(self, after: int, count: int, context: float) -> Reals:
        """What each of `count` more tokens adds to a pass of `after`, given each one's context."""
        sizes: Any = np.arange(after, after + count + 1)
        passes_s: Reals = self.seconds(Shape(sizes, 0, sizes * context))
        return passes_s[1:] - passes_s[:-1]

    def drag(self, optimism: float = 0) -> float:
        """The share of a drafter's time that a pass loses: to the memory bus, say."""
        deviation = math.sqrt(self._covariance[_DRAG, _DRAG])
        return min(max(0.0, float(self._terms[_DRAG]) - optimism * deviation), 1.0)

    def doubt(self) -> None:
        """Lets the next timing set the level of the whole curve."""
        self._drift(1.0)

    def observe(self, shape: Shape, seconds: float, trust: float = 1, overlap_s: float = 0) -> None:
        """`overlap_s` is how long a drafter worked meanwhile."""
        seconds = max(seconds, _SHORTEST_S)
        if not self.is_measured:
            self._start(shape, seconds)
        self._drift(self._noise / 3)
        is_settled = self._covariance.diagonal() < self._first_variances
        self._covariance += np.diag(is_settled * self._first_variances * _WANDER**2)

        within = np.minimum(np.maximum(shape.tokens - _SIZES[:-1], 0), _WIDTHS)
        amounts = np.concatenate([[1], within, [shape.context, shape.attention, overlap_s]])
        expected_s, sway = float(amounts @ self._terms), self._covariance @ amounts
        variance = amounts @ sway + (self._noise / trust * min(expected_s, seconds)) ** 2
        surprise = seconds - expected_s
        # A stall moves the terms no further than a large error would. Nothing is quick by chance.
        weight = 1 / max(1.0, surprise / (_OUTLIER_SIGMAS * math.sqrt(variance)))
        gain = sway * (weight / variance)
        least = np.append(self._terms[0] / 16, np.zeros(len(gain) - 1))
        self._covariance -= np.outer(gain, sway)
        self._terms = _at_least(least, self._terms + gain * surprise, self._covariance)
        # A steady device shows small differences between sizes, which a noisy one would drown.
        scatter = min(max(1.5 * abs(surprise) / seconds, _LEAST_NOISE), 2 * self._most_noise)
        self._noise = min(self._noise + (scatter - self._noise) / _NOISE_MEMORY, self._most_noise)

    def _start(self, shape: Shape, seconds: float) -> None:
        """The first timing gives the unit. It may have been compute-bound, or still flat."""
        scales = np.append(np.full(len(self._terms) - 1, seconds / self.seconds(shape)), 1)
        self._terms, self._first_variances = self._terms * scales, self._first_variances * scales**2
        self._covariance *= np.outer(scales, scales)
        if shape.tokens > self._free_tokens:
            flat = _roofline(2 * shape.tokens)[0][:_CONTEXT] * seconds - self._terms[:_CONTEXT]
            self._covariance[:_CONTEXT, :_CONTEXT] += np.outer(flat, flat) / 4
        self.is_measured = True
        self.doubt()

    def _drift(self, deviation: float) -> None:
        """A machine that gets slower does so in all its times."""
        times = np.append(self._terms[:_DRAG], 0)
        self._covariance += deviation**2 * np.outer(times, times)


def _at_least(least: Reals, terms: Reals, covariance: Reals) -> Reals:
    """Raises the terms that are too low, and moves those that were fitted to make up for them."""
    if len(low := np.flatnonzero(terms < least)):
        among = covariance[np.ix_(low, low)]
        among += np.diag(
            among.diagonal() * 1e-6 + np.finfo(float).tiny
        )  # so that it has an inverse
        terms = terms + covariance[:, low] @ np.linalg.solve(among, (least - terms)[low])
    bounded: Reals = np.maximum(terms, least)
    return bounded


def _roofline(knee: float, context_share: float | None = None) -> tuple[Reals, Reals]:
    """The terms' first means and covariance, in units of a pass of one token."""

    def slopes(knee: float) -> Reals:
        per_token: Reals = np.diff((1 + (_SIZES / knee) ** 4) ** (1 / 4)) / _WIDTHS + 0.03 / knee
        return per_token

    means = np.concatenate([[1], slopes(knee), [context_share or 3e-4 / knee, 3e-5 / knee, 0.3]])
    deviations = np.concatenate([[0.5], 0 * _WIDTHS, 2 * means[[_CONTEXT, _ATTENTION]], [0.3]])
    covariance = np.diag(deviations**2)
    bends = _BEND / _WIDTHS + 0.4 * slopes(knee)
    apart = abs(np.subtract.outer(*2 * [np.arange(len(bends))]))
    earlier = (slopes(knee / 1.5) - slopes(knee * 1.5)) / 2  # if the knee is not where we guess
    local = np.outer(bends, bends) * _LIKENESS**apart
    covariance[_SLOPES, _SLOPES] = local + np.outer(earlier, earlier)
    return means, covariance
