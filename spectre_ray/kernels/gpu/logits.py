"""What is done to logits on the device before a pick, in plain torch. Nothing here waits for it.

Each function does for a batch what `engine.sampling` does for one position on the host.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spectre_ray.kernels.reference import WHOLE, Draws, Penalties, Shard
from spectre_ray.kernels.torch_backend import upload

_CERTAIN = 1e9  # a score that no noise can beat
_SORTED_AT_ONCE = 4 << 20  # logits, each of which takes some 65 bytes meanwhile


class Asked(NamedTuple):
    """`Draws` as the host knows them. In place of floors it has the rules that set them."""

    rows: NDArray[Any]
    keys: NDArray[Any]
    temperatures: NDArray[Any]
    cuts: NDArray[Any]  # fp32 [draws, 4]: the temperature, top_k, top_p and min_p
    guesses: NDArray[Any]
    starts: NDArray[Any]

    def in_order(self) -> "Asked":
        """Of logits that have a row for each draw."""
        return self._replace(rows=np.arange(len(self.rows), dtype=np.int32))


class Edits(NamedTuple):
    """What `logits_processors.adjust` would do to some draws. A rule that none has is empty."""

    spans: NDArray[Any]  # these two as in `Penalties`
    sizes: NDArray[Any]
    biased: NDArray[Any]  # int64 [biases, 2]: a draw and a token
    biases: NDArray[Any]  # fp32
    masked: NDArray[Any]  # the draws that have a grammar
    masks: NDArray[Any]  # uint8, with a bit for each token


UNCUT = (1.0, 0, 1.0, 0.0)


def edited(
    logits: Tensor,
    edits: Edits,
    history: Tensor | None,
    penalise: Callable[[Tensor, Penalties], Tensor],
    first: int = 0,
) -> Tensor:
    """In fp32. `logits` has a row for each draw, and a column for each token from `first` on."""
    device, width = logits.device, logits.shape[1]
    if len(edits.spans):
        assert history is not None
        tables = upload(device, edits.spans, edits.sizes)
        scores = penalise(logits, Penalties(history - first if first else history, *tables))
    else:
        scores = logits.to(torch.float32, copy=True)

    draws, columns = edits.biased[:, 0], edits.biased[:, 1] - first
    if (is_own := (columns >= 0) & (columns < width)).any():
        places = (draws * width + columns)[is_own]
        scores.view(-1).index_add_(0, *upload(device, places, edits.biases[is_own]))

    if len(edits.masked):  # a rank's first token is at the start of a byte
        rows, masks = upload(
            device, edits.masked, edits.masks[:, first // 8 :][:, : -(-width // 8)]
        )
        bits = masks[..., None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        is_barred = bits.flatten(1)[:, :width] == 0
        known = scores[:, : is_barred.shape[1]]
        known[rows] = known[rows].masked_fill_(is_barred, -math.inf)
    return scores


def stage_draws(logits: Tensor, asked: Asked, shard: Shard = WHOLE) -> Draws:
    none = np.full(len(asked.rows), -np.inf, np.float32)
    *fields, cuts = upload(logits.device, *asked._replace(cuts=none), asked.cuts)
    draws, (_, top_k, top_p, min_p) = Draws(*fields), asked.cuts.T
    if not (top_k.any() or (top_p < 1).any() or min_p.any()):
        return draws
    depth = np.where(top_k, top_k, np.where(top_p < 1, np.inf, 1)).max()
    step = max(1, _SORTED_AT_ONCE // int(min(depth, logits.shape[1])))
    for some in (slice(first, first + step) for first in range(0, len(cuts), step)):
        draws.floors[some] = _floors(_ranked(logits[draws.rows[some]], depth, shard), cuts[some])
    return draws


def _ranked(logits: Tensor, depth: float, shard: Shard) -> Tensor:
    """Each row's `depth` highest over all the ranks, from the highest down."""
    own = logits.topk(int(min(depth, logits.shape[1]))).values
    every = shard.all_gather(own)
    return (own if every is own else every.topk(int(min(depth, every.shape[1]))).values).float()


def _floors(ranked: Tensor, cuts: Tensor) -> Tensor:
    """The least logit of each row that may be picked."""
    (temperature, top_k, top_p, min_p), depth = cuts.T[..., None], ranked.shape[1]
    best, kth = ranked[:, :1], ((top_k - 1).clamp(max=depth - 1) % depth).long()
    is_past = torch.arange(depth, device=ranked.device) > kth
    chances = ((ranked - best) / temperature).masked_fill_(is_past, -math.inf).softmax(dim=1)
    last = (chances.cumsum(dim=1) < top_p).sum(dim=1, keepdim=True).where(top_p < 1, kth)
    by_rank = ranked.gather(1, last.minimum(kth)).where((top_k > 0) | (top_p < 1), -math.inf)
    floors: Tensor = by_rank.maximum(best + temperature * min_p.log())
    return floors[:, 0]


def accept_or_resample(
    chances: Tensor, guesses: Tensor, uniforms: Tensor, proposal: tuple[Tensor, Tensor]
) -> Tensor:
    """Scores from which a pick at temperature 1 is the guess, if it is accepted, or else a draw
    from the residual. A drafter's embedding table may be padded further than ours."""
    (tokens, proposed), last = proposal, chances.shape[1] - 1
    q = torch.zeros_like(chances).scatter_add_(
        1, tokens.clamp(max=last), proposed * (tokens <= last)
    )
    at = guesses.clamp(max=last)[:, None].long()
    is_accepted = (at == guesses[:, None]) & (
        uniforms[:, None] * q.gather(1, at) < chances.gather(1, at)
    )
    excess = (chances - q).clamp_(min=0)
    scores = excess.where(excess.any(dim=1, keepdim=True), chances).log_()
    return scores.scatter_(1, at, scores.gather(1, at).masked_fill_(is_accepted, _CERTAIN))


def chances_of(scores: Tensor, temperatures: Tensor, floors: Tensor) -> Tensor:
    kept = scores.masked_fill(scores < floors[:, None], -math.inf)
    return ((kept - kept.amax(dim=1, keepdim=True)) / temperatures[:, None]).softmax(dim=1)


def logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token's, then the highest few, and then whose those are."""
    every = logits.log_softmax(dim=1, dtype=torch.float32)
    top = every.topk(min(alternatives, every.shape[1]))
    return every.gather(1, tokens.clamp(min=0)[:, None].long())[:, 0], top.values, top.indices
