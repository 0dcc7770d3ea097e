"""Reports log-probabilities."""

import numpy as np

from spectre_ray.engine.request import Score
from spectre_ray.kernels.interface import Floats


def score(logits: Floats, token: int, alternatives: int) -> Score:
    peak = logits.max()
    normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    count = min(alternatives, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    best.sort(key=lambda other: (-logits[other], other))
    top = [Score(other, float(logits[other]) - normaliser) for other in best]
    return Score(token, float(logits[token]) - normaliser, top)
