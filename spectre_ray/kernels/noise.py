"""Counter-based randomness: a draw is a function of its key and index, never of earlier draws."""

import math

import numpy as np

from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel


@kernel
def _mix(key: np.uint64, index: int) -> np.uint64:
    """Output number `index` of the SplitMix64 generator seeded with `key`."""
    z = key + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def uniform(key: np.uint64, index: int) -> float:
    """A draw strictly between 0 and 1."""
    return (float(_mix(key, index) >> np.uint64(12)) + 0.5) / 2.0**52


@kernel
def gumbel_argmax(scores: Floats, key: np.uint64) -> int:
    """Samples from softmax(scores): the argmax of each score plus its token's Gumbel noise."""
    best, best_score = 0, -math.inf
    for token in range(len(scores)):
        u = uniform(key, token)
        # The noise is below −log(1 − u), itself at most 4 + 1 / (148 · (1 − u)). Most tokens
        # cannot win even with that, and are spared both logarithms.
        if (best_score - scores[token] - 4.0) * (1.0 - u) * 148.0 > 1.0:
            continue
        noised = scores[token] - math.log(-math.log(u))
        if noised > best_score:
            best, best_score = token, noised
    return best


@kernel
def lead(logits: Floats, winner: int, key: np.uint64, temperature: float) -> float:
    """The winner's softmax probability among the logits plus `temperature` times their noise.

    Two models with the same noise pick alike when this is high, at any temperature.
    """

    def noised(token: int) -> float:
        noise = -math.log(-math.log(uniform(key, token))) if temperature else 0.0
        return float(logits[token]) + temperature * noise

    top, total = noised(winner), 0.0
    for token in range(len(logits)):
        if logits[token] > logits[winner] - 10:  # the rest add too little to be worth their time
            total += math.exp(noised(token) - top)
    return 1 / total if total > 1 else 1.0
