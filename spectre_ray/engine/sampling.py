"""The arithmetic of one position. Its randomness depends only on the seed and the position."""

import hashlib
import math
from enum import Enum

import numpy as np

from spectre_ray.engine.plan import PROPOSAL_TOKENS
from spectre_ray.engine.request import Logprob, Sampling, Score
from spectre_ray.engine.slots import Ints, Reals, Tokens
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.noise import gumbel_argmax, lead, uniform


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
        ranked = np.sort(scores)[::-1][: sampling.top_k or None]  # a GPU sees no ties past those
        mass = np.cumsum(softmax(ranked))
        last = min(int(np.searchsorted(mass, sampling.top_p)), len(ranked) - 1)
        scores[scores < ranked[last]] = -np.inf
    if sampling.min_p:
        scores[scores < math.log(sampling.min_p)] = -np.inf
    return scores


def softmax(scores: Floats) -> Reals:
    """Of processed scores, whose largest is 0."""
    weights: Reals = np.exp(scores, dtype=np.float64)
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


def propose(logits: Floats, sampling: Sampling, position: int) -> tuple[int, Ints, Reals]:
    """Picks among the best few tokens only, so that their distribution is small enough to send."""
    scores = process(logits, sampling)
    best = np.argpartition(scores, -min(PROPOSAL_TOKENS, len(scores)))[-PROPOSAL_TOKENS:]
    truncated = np.full_like(scores, -np.inf)
    truncated[best] = scores[best]
    token = gumbel_argmax(truncated, noise_key(sampling, position, Draw.PICK))
    return token, best, softmax(scores[best])


def accept_or_resample(
    logits: Floats, sampling: Sampling, position: int, guess: int, proposal: tuple[Tokens, Reals]
) -> int:
    """Keeps `guess` with probability min(1, p/q), or else draws from the residual."""
    p, (tokens, chances) = softmax(process(logits, sampling)), proposal
    known = tokens < len(p)  # a drafter's embedding table may be padded further than ours
    q = np.bincount(tokens[known], chances[known], len(p)).astype(np.float64)
    chance = uniform(noise_key(sampling, position, Draw.ACCEPT), 0)
    if guess < len(p) and chance * q[guess] < p[guess]:
        return guess
    with np.errstate(divide="ignore"):
        scores = np.log(residual(p, q)).astype(np.float32)
    return gumbel_argmax(scores, noise_key(sampling, position, Draw.RESIDUAL))


def residual(p: Reals, q: Reals) -> Reals:
    excess: Reals = np.maximum(p - q, 0)
    return excess if excess.any() else p  # none is left only by rounding, when p equals q


def score(logits: Floats, token: int, alternatives: int) -> Score:
    peak = logits.max()
    normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    count = min(alternatives, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    best.sort(key=lambda other: (-logits[other], other))
    top = [Logprob(other, float(logits[other]) - normaliser) for other in best]
    return Score(token, float(logits[token]) - normaliser, top)
