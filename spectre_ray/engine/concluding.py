"""Turns a pass's logits into its outcomes, on the host."""

from collections.abc import Iterator

import numpy as np

from spectre_ray.engine import sampler
from spectre_ray.engine.adjusting import adjust
from spectre_ray.engine.plan import Outcome, Plan, Row
from spectre_ray.engine.scoring import score
from spectre_ray.engine.verifier import verify
from spectre_ray.kernels.interface import Array, Floats


def conclude(plan: Plan, logits: Array) -> list[Outcome]:
    values = np.asarray(logits)
    return [conclude_row(row, values[span.start : span.stop]) for row, span in spans(plan)]


def spans(plan: Plan) -> Iterator[tuple[Row, range]]:
    """Each row, and where its logits are."""
    end = 0
    for row in plan:
        start, end = end, end + len(row.wanted_logits)
        yield row, range(start, end)


def conclude_row(row: Row, logits: Floats) -> Outcome:
    pick = row.pick
    if pick and pick.propose:
        token, proposal = sampler.propose(adjust(logits[0], pick, 0), pick.sampling, pick.position)
        # Of the distribution and not of the token, whose value must not decide if it is verified.
        return Outcome([token], proposal, confidence=max(proposal.probabilities))
    if pick and pick.with_confidence:
        adjusted = adjust(logits[0], pick, 0)
        token, confidence = sampler.pick_with_confidence(adjusted, pick.sampling, pick.position)
        return Outcome([token], confidence=confidence)
    tokens = verify(logits[len(row.following) :], pick) if pick else []
    if row.logprobs is None:
        return Outcome(tokens)
    scored = zip(logits, row.following + tokens, strict=False)
    return Outcome(tokens, scores=[score(each, token, row.logprobs) for each, token in scored])
