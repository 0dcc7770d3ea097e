"""Picks a token from logits, with randomness that depends only on the seed and the position."""

import hashlib
import math
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from spectre_ray.engine.plan import Proposal
from spectre_ray.engine.request import Sampling
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.noise import gumbel_argmax, lead

PROPOSAL_TOKENS = 32
"""How many of its best tokens a drafter chooses among under rejection sampling."""


class Draw(Enum):
    """Independent streams of randomness. Sharing one among them would bias rejection sampling."""

    PICK = 0
    ACCEPT = 1
    RESIDUAL = 2


def noise_key(sampling: Sampling, position: int, draw: Draw) -> np.uint64:
    counter = f"{sampling.seed},{sampling.choice},{position},{draw.value}".encode()
    return np.uint64(int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()))


def process(logits: Floats, sampling: Sampling) -> Floats:
    """Applies temperature, then top-k, top-p and min-p. Ties at a cut are all kept."""
    scores: Floats = (logits - logits.max()) / np.float32(sampling.temperature)
    if 0 < sampling.top_k < len(scores):
        scores[scores < np.partition(scores, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        ranked = np.sort(scores)[::-1]
        mass = np.cumsum(softmax(ranked))
        last = min(int(np.searchsorted(mass, sampling.top_p)), len(ranked) - 1)
        scores[scores < ranked[last]] = -np.inf
    if sampling.min_p:
        scores[scores < math.log(sampling.min_p)] = -np.inf
    return scores


def softmax(scores: Floats) -> NDArray[np.float64]:
    """Of processed scores, whose largest is 0."""
    weights: NDArray[np.float64] = np.exp(scores, dtype=np.float64)
    weights /= weights.sum()
    return weights


def pick(logits: Floats, sampling: Sampling, position: int) -> int:
    if sampling.greedy:
        return int(logits.argmax())
    return gumbel_argmax(process(logits, sampling), noise_key(sampling, position, Draw.PICK))


def pick_with_confidence(logits: Floats, sampling: Sampling, position: int) -> tuple[int, float]:
    """The token of `pick`, and how far it is ahead of the others, from 0 to 1."""
    if sampling.greedy:
        token = int(logits.argmax())
        return token, lead(logits, token, np.uint64(0), 0.0)
    scores, key = process(logits, sampling), noise_key(sampling, position, Draw.PICK)
    token = gumbel_argmax(scores, key)
    return token, lead(scores * np.float32(sampling.temperature), token, key, sampling.temperature)


def propose(logits: Floats, sampling: Sampling, position: int) -> tuple[int, Proposal]:
    """Picks among the best few tokens only, so that their distribution is small enough to send."""
    scores = process(logits, sampling)
    best = np.argpartition(scores, -min(PROPOSAL_TOKENS, len(scores)))[-PROPOSAL_TOKENS:]
    truncated = np.full_like(scores, -np.inf)
    truncated[best] = scores[best]
    token = gumbel_argmax(truncated, noise_key(sampling, position, Draw.PICK))
    return token, Proposal(best.tolist(), softmax(scores[best]).tolist())
