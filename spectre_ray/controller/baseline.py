"""Estimates how long plain decoding would have taken for a round's tokens.

It assumes the same requests in flight. Drafts end some requests of a batch well before others, and
plain decoding would have gone on with all of them. So a slot that is ahead of the batch keeps its
place in the imagined plain pass until the others catch up, or else the last few rows of a batch
would each be credited with whole passes.
"""

import numpy as np

from spectre_ray.controller.estimates import Estimates
from spectre_ray.controller.rounds import Round
from spectre_ray.engine.plan import Shape


class Baseline:
    def __init__(self, slots: int) -> None:
        self.has_stragglers = False  # in the last round: rows that others had left behind
        self._lead = np.zeros(slots)  # tokens by which each slot is ahead of plain decoding

    def reset(self) -> None:
        """When no request is running."""
        self._lead[:] = 0

    def advance(self, round_: Round) -> tuple[float, int]:
        """Returns how many plain passes the round's tokens would have taken, and of what batch."""
        lead, slots, counts = self._lead, round_.plan.slots, round_.picks.counts
        if not (rows := int(np.count_nonzero(counts))):
            return 0.0, 0
        is_in_pass = lead > 0.5
        is_in_pass[slots] = counts
        batch = int(np.count_nonzero(is_in_pass))
        passes = int(counts.sum()) / batch
        lead[slots] += counts
        lead -= passes
        lead *= is_in_pass
        self.has_stragglers = batch > rows
        return passes, batch


def plain_seconds(
    round_: Round, passes: float, batch: int, known: Estimates, gap_s: float
) -> tuple[float, float]:
    """For those passes and any prefill that the round had, and for one decoded token.

    `gap_s` comes before each plain round.
    """
    cost, state, plan = known.pass_cost, round_.state, round_.plan
    context = state.context * batch / len(state.rows)
    decoding_s: float = cost.seconds(Shape(batch, context, context))
    round_s, prefill_s = decoding_s + (known.plain_host_s.value or 0.0) + gap_s, 0.0
    if not round_.is_pure_decoding:
        bare = plan._replace(counts=plan.counts - plan.draft_counts)
        bare_s = round_.pass_s * cost.seconds(bare.shape) / cost.seconds(plan.shape)
        prefill_s = max(0.0, bare_s - decoding_s)
    return passes * round_s + prefill_s, round_s / batch
