"""Decides how much of a draft stands, such that the answer is the target's own."""

import numpy as np
from numpy.typing import NDArray

from spectre_ray.engine import sampler
from spectre_ray.engine.adjusting import adjust
from spectre_ray.engine.plan import Pick, Proposal
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import Draw, noise_key
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.noise import gumbel_argmax, uniform


def verify(logits: Floats, pick: Pick) -> list[int]:
    """Returns the accepted drafts and the bonus. `logits` has a row for each."""
    draft, sampling = pick.draft, pick.sampling
    tokens: list[int] = []
    for index, guess in enumerate([*draft.tokens, None]):
        scores, position = adjust(logits[index], pick, index), pick.position + index
        # For a copy, whose q is one-hot, rejection sampling comes to the same as picking.
        if guess is not None and index < len(draft.proposals):
            tokens.append(
                _accept_or_resample(scores, guess, draft.proposals[index], sampling, position)
            )
        else:
            tokens.append(sampler.pick(scores, sampling, position))
        if tokens[-1] != guess:
            break
    return tokens


def _accept_or_resample(
    logits: Floats, guess: int, proposal: Proposal, sampling: Sampling, position: int
) -> int:
    """Keeps `guess` with probability min(1, p/q), or else draws from the residual."""
    p = sampler.softmax(sampler.process(logits, sampling))
    q = np.zeros_like(p)
    for token, probability in zip(proposal.tokens, proposal.probabilities, strict=True):
        if token < len(q):  # a drafter's embedding table may be padded further than ours
            q[token] = probability
    chance = uniform(noise_key(sampling, position, Draw.ACCEPT), 0)
    if guess < len(p) and chance * q[guess] < p[guess]:
        return guess
    with np.errstate(divide="ignore"):
        scores = np.log(residual(p, q)).astype(np.float32)
    return gumbel_argmax(scores, noise_key(sampling, position, Draw.RESIDUAL))


def residual(p: NDArray[np.float64], q: NDArray[np.float64]) -> NDArray[np.float64]:
    excess: NDArray[np.float64] = np.maximum(p - q, 0)
    return excess if excess.any() else p  # none is left only by rounding, when p equals q
