"""Turns a pass's logits into its outcomes on a GPU, waiting for it once.

Rows with penalties, a bias, a grammar, logprobs or rejection sampling are concluded by the host's
code. Their logits come over in the same wait.
"""

import math
from itertools import accumulate

import numpy as np
from torch import Tensor

from spectre_ray.engine.adjusting import adjusts
from spectre_ray.engine.concluding import conclude_row, spans
from spectre_ray.engine.plan import Outcome, Pick, Plan, Row
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import Draw, noise_key
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.reference import Draws, Ops
from spectre_ray.kernels.torch_backend import upload

_SORTED_AT_ONCE = 64  # rows of logits, which bounds the memory for it


def conclude_on_gpu(gpu: Gpu, ops: Ops, plan: Plan, logits: Tensor) -> list[Outcome]:
    rows = [(row, span, _plain_pick(row)) for row, span in spans(plan)]
    picks = [(pick, span) for _, span, pick in rows if pick]
    for_host = np.array([index for _, span, pick in rows if not pick for index in span], np.int32)
    results = [logits[upload(for_host, gpu.device)].float()]
    results += ops.pick(logits, _draws(picks, logits)) if picks else ()
    copies = [result.to("cpu", non_blocking=True) for result in results]
    gpu.wait()

    host_logits, (tokens, leads) = copies[0].numpy(), [c.tolist() for c in copies[1:]] or ([], [])
    outcomes, drawn, scored = [], 0, 0
    for row, span, pick in rows:
        if pick:
            kept = [token for token in tokens[drawn : drawn + len(span)] if token >= 0]
            lead = min(1.0, leads[drawn])  # which is 1 for a NaN too
            outcomes.append(Outcome(kept, confidence=lead if pick.with_confidence else None))
            drawn += len(span)
        else:
            outcomes.append(conclude_row(row, host_logits[scored : scored + len(span)]))
            scored += len(span)
    return outcomes


def _plain_pick(row: Row) -> Pick | None:
    pick = row.pick
    if (
        not pick
        or row.logprobs is not None
        or adjusts(pick)
        or pick.propose
        or pick.draft.proposals
    ):
        return None
    return pick


def _draws(picks: list[tuple[Pick, range]], logits: Tensor) -> Draws:
    samplings = [pick.sampling for pick, span in picks for _ in span]
    keys = [
        0 if pick.sampling.greedy else noise_key(pick.sampling, pick.position + index, Draw.PICK)
        for pick, span in picks
        for index in range(len(span))
    ]
    columns = (
        np.array([index for _, span in picks for index in span], np.int32),
        np.array(keys, np.uint64).view(np.int64),
        np.array([0 if each.greedy else each.temperature for each in samplings], np.float32),
        np.full(len(samplings), -np.inf, np.float32),
        np.array([token for pick, _ in picks for token in (*pick.draft.tokens, -1)], np.int32),
        np.array(list(accumulate((len(span) for _, span in picks), initial=0)), np.int32),
    )
    draws = Draws(*(upload(column, logits.device) for column in columns))
    cut = [index for index, each in enumerate(samplings) if not each.greedy and _cuts(each)]
    for first in range(0, len(cut), _SORTED_AT_ONCE):
        some = cut[first : first + _SORTED_AT_ONCE]
        places = upload(np.array(some, np.int64), logits.device)
        draws.floors[places] = _floors(logits[draws.rows[places]], [samplings[i] for i in some])
    return draws


def _cuts(sampling: Sampling) -> bool:
    return bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)


def _floors(logits: Tensor, samplings: list[Sampling]) -> Tensor:
    """For each row, the least logit that `sampler.process` would keep."""
    size = min(max(each.top_k or logits.shape[1] for each in samplings), logits.shape[1])
    table = [
        (
            each.temperature,
            min(each.top_k or size, size) - 1,
            each.top_p if each.top_p < 1 else math.inf,
            each.temperature * math.log(each.min_p) if each.min_p else -math.inf,
        )
        for each in samplings
    ]
    temperature, kth, top_p, drop = upload(np.array(table, np.float32), logits.device).T[..., None]
    ranked = logits.topk(size, dim=1).values.float()
    best, by_rank = ranked[:, :1], ranked.gather(1, kth.long())
    scores = ((ranked - best) / temperature).masked_fill(ranked < by_rank, -math.inf)
    last = (scores.softmax(dim=1).cumsum(dim=1) < top_p).sum(dim=1, keepdim=True)
    by_mass = ranked.gather(1, last.clamp(max=size - 1))
    floors: Tensor = by_rank.maximum(by_mass).maximum(best + drop)
    return floors[:, 0]
