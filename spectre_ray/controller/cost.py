"""Learns what a pass costs from the passes that happen anyway.

A pass takes the longer of reading the weights and multiplying its tokens by them, with a rounded
knee between the two, and then attention and a toll for each token. In a mixture of experts, more
tokens also spread over more weights. So a plain pass and a prefill already tell what sizes in
between would cost, and nothing has to be tried just to be measured. An extended Kalman filter fits
the terms to the logarithm of each timing, and lets them drift as a machine's speed does.
"""

import math
from typing import Any

import numpy as np

from spectre_ray.engine.plan import Shape
from spectre_ray.engine.slots import Reals

PASS_NOISE = 0.08
DISTURBED_TRUST = 0.3  # in a pass that had a drafter in prefill beside it, for who knows how long

# Each term's first mean and standard deviation. All but the last two are logarithms.
_READ, _TOKEN, _SHARPNESS, _CONTEXT, _ATTENTION, _TOLL, _SPREAD, _DRAG = range(8)
_MEANS = np.array([0, 0, math.log(4), math.log(3e-4), math.log(3e-5), math.log(0.05), 0, 0.3])
_DEVIATIONS = np.array([0.6, 0.6, 0.6, 1, 1, 1, 0.06, 0.3])
_LOWEST = np.array([-20, -30, 0, -20, -20, -7, 0, 0])
_HIGHEST = np.array([10, 10, math.log(24), -4, -4, 0, 0.6, 1.2])
_SPEED = np.outer(*2 * [np.array([1, 1, 0, 0, 0, 0, 0, 0])])  # what a faster machine changes
_WANDER = np.array([0.005, 0.005, 0.01, 0.01, 0.01, 0.01, 0.004, 0.01])  # of each, per timing
_LEAST_NOISE, _NOISE_MEMORY = 0.01, 16
_OUTLIER_SIGMAS = 2.5
_SHORTEST_S = 1e-7


class CostCurve:
    def __init__(self, noise: float, free_tokens: int) -> None:
        """`noise` is a timing's relative scatter at most, and `free_tokens` a guess at the knee."""
        self.is_measured = False
        self._noise = self._most_noise = noise
        self._terms = _MEANS.copy()
        self._terms[[_TOKEN, _CONTEXT]] -= math.log(free_tokens)
        self._covariance = np.diag(_DEVIATIONS**2) + 100 * _SPEED

    def seconds(self, shape: Shape) -> Any:
        """The shape's fields may be arrays, to price many passes at once."""
        read_s, token_s, sharpness, context, attention, toll, *_ = np.exp(self._terms).tolist()
        read, multiply = (
            shape.tokens ** float(self._terms[_SPREAD]),
            shape.tokens * token_s / read_s,
        )
        weights = (read**sharpness + multiply**sharpness) ** (1 / sharpness)
        others = toll * shape.tokens + attention * shape.attention
        return read_s * (weights + context * shape.context) + token_s * others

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
        self._covariance += _SPEED

    def observe(self, shape: Shape, seconds: float, trust: float = 1, overlap_s: float = 0) -> None:
        """`overlap_s` is how long a drafter worked meanwhile."""
        self.is_measured = True
        is_young = self._covariance.diagonal() < _DEVIATIONS**2
        self._covariance += (self._noise / 3) ** 2 * _SPEED + np.diag(is_young * _WANDER**2)

        expected_s, gradient = self._predict(shape, overlap_s)
        sway = self._covariance @ gradient
        variance = gradient @ sway + (self._noise / trust) ** 2
        surprise = math.log(max(seconds, _SHORTEST_S) / expected_s)
        # An outlier moves the terms no further than a large error would, and settles less.
        weight = 1 / max(1.0, abs(surprise) / (_OUTLIER_SIGMAS * math.sqrt(variance)))
        gain = sway * (weight / variance)
        self._terms = np.minimum(np.maximum(self._terms + gain * surprise, _LOWEST), _HIGHEST)
        self._covariance -= weight * np.outer(gain, sway)
        # A steady device shows small differences between sizes, which a noisy one would drown.
        scatter = min(max(1.5 * abs(surprise), _LEAST_NOISE), 2 * self._most_noise)
        self._noise = min(self._noise + (scatter - self._noise) / _NOISE_MEMORY, self._most_noise)

    def _predict(self, shape: Shape, overlap_s: float) -> tuple[float, Reals]:
        """The seconds, and the gradient of their logarithm in the terms."""
        read_s, token_s, sharpness, context, attention, toll, *_ = np.exp(self._terms).tolist()
        spread_s = read_s * shape.tokens ** float(self._terms[_SPREAD])
        excess = math.log(shape.tokens * token_s / spread_s)
        bend = float(np.logaddexp(0, sharpness * excess)) / sharpness
        weights_s, bound = spread_s * math.exp(bend), math.exp(sharpness * (excess - bend))
        kv_s, attention_s = read_s * context * shape.context, token_s * attention * shape.attention
        toll_s = token_s * toll * shape.tokens
        seconds = weights_s + kv_s + attention_s + toll_s + self.drag() * overlap_s
        slopes = [
            weights_s * (1 - bound) + kv_s,  # `bound` is how far the multipliers set the pace
            weights_s * bound + attention_s + toll_s,
            weights_s * (bound * excess - bend),
            kv_s,
            attention_s,
            toll_s,
            weights_s * (1 - bound) * math.log(shape.tokens),
            overlap_s,
        ]
        return seconds, np.array(slopes) / seconds
