"""95% confidence intervals that hold from two samples up."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Work = tuple[int, float]  # tokens, and the seconds they took


def speed_up_interval(
    base: Sequence[Work], other: Sequence[Work], picked_from: int = 1
) -> tuple[float, float] | None:
    """Of `other`'s speed over `base`'s. They are paired, so a wave slow on both does not widen it.

    If `base` is the fastest of several arms on these same samples, it is `picked_from` so many.
    """
    pairs = np.array([(*a, *b) for a, b in zip(base, other, strict=True) if any((*a, *b))])
    if len(pairs) < 2 or (np.count_nonzero(pairs, axis=0) < 2).any():
        return None
    ends = _jackknife(pairs, lambda sums: np.log(sums) @ [-1, 1, 1, -1], 0.05 / picked_from)
    low, high = np.exp(ends).tolist()
    return low, high


def mean_interval(groups: Sequence[tuple[float, int]]) -> tuple[float, float] | None:
    """Of a mean, from the (sum, count) of each group. Only the groups need be independent."""
    if len(groups) < 2:
        return None
    return _jackknife(np.array(groups), lambda sums: sums[..., 0] / sums[..., 1], 0.05)


def spell(interval: tuple[float, float] | None, style: str) -> str:
    if interval is None:
        return "(no interval from one sample)"
    return f"({interval[0]:{style}} to {interval[1]:{style}})"


def student_t(miss: float, degrees: int) -> float:
    """What |t| exceeds with the chance `miss`."""
    # With t = √degrees · tan(angle), the angle's density goes as cos(angle) ** (degrees - 1).
    edges = np.linspace(0, np.pi / 2, 2049)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(1 - miss, mass / mass[-1], edges[1:])))


def _jackknife(
    samples: Array, statistic: Callable[[Array], Array], miss: float
) -> tuple[float, float]:
    """For a function of the columns' sums, from how it moves as each sample is left out."""
    sums = samples.sum(axis=0)
    value = float(statistic(sums))
    # The textbook factor of (n - 1) / n would make it too narrow where a few samples weigh most.
    error = float(np.linalg.norm(statistic(sums - samples) - value))
    reach = student_t(miss, len(samples) - 1) * error
    return value - reach, value + reach
