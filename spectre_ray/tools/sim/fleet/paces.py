"""How fast a target decodes with drafts: rehearsals of the real workers, on a grid, as needed.

A drafter enters only as the time of its step. So one grid serves every drafter, however many
a target has and whatever else they are doing.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from spectre_ray.emulation.costs import Costs, Host, PassCosts
from spectre_ray.engine.plan import Plan, Shape
from spectre_ray.speculation.settings import Compression
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.rehearsal import PairSpec, Rehearsal, ReplicaSpec, rehearse
from spectre_ray.tools.sim.scripts import synthetic

_MOST_TOKENS, _FEWEST_TOKENS = 256, 64  # of each request in a rehearsal
_SPARE_SCRIPTS = 32
_PROMPT_TOKENS, _SHORTEST_CONTEXT = 2, 128
_SETTLING_SHARE = 0.2
_FASTEST, _SLOWEST = -7, 2  # a draft step over a plain round, as powers of two
_STEPS_PER_OCTAVE = 8


class Pace(NamedTuple):
    """Of a mean round."""

    tokens: float = 1.0  # that a row commits
    stretch: float = 1.0  # its time, over a plain round's
    width: float = 1.0  # tokens that a row puts in the pass
    drafted: float = 0.0  # the share of rows with a draft
    drafter_share: float = 0.0  # of the time, in which a drafter works


PLAIN_PACE = Pace()


def step_seconds(
    costs: PassCosts, host: Host, rows: float, context: float, chained: int = 1
) -> float:
    """Of a step with one token for each row, and `context` tokens for them all.

    Steps that are `chained` share the host's time.
    """
    host_s = (host.round_s + host.row_s * rows) / chained
    return costs.seconds(Shape(rows, context, context)) + host_s


class Paces:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._rehearsed: dict[tuple[object, ...], Pace] = {}
        self._blended: dict[tuple[object, ...], Pace] = {}

    def pace(
        self, target: ModelSpec, acceptance: float, rows: int, context: float, step_cost: float
    ) -> Pace:
        """`context` is a row's, and `step_cost` a draft step's time over a plain round's."""
        matters = target.costs.exact.context_s or target.costs.exact.attention_s
        bucket = max(_SHORTEST_CONTEXT, 2 ** round(math.log2(context))) if matters else 0
        octaves = min(max(_FASTEST, math.log2(step_cost)), _SLOWEST)
        octaves = round(octaves * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE
        key = target.kind, acceptance, rows, bucket, octaves
        if key not in self._blended:
            corners = [
                (a * b, self._at(target, acceptance, round(batch), bucket, cost))
                for batch, a in _between_powers_of_two(rows)
                for cost, b in _between_powers_of_two(2**octaves)
            ]
            weighted = ([weight * figure for figure in pace] for weight, pace in corners)
            self._blended[key] = Pace(*map(sum, zip(*weighted, strict=True)))
        return self._blended[key]

    def _at(
        self, target: ModelSpec, acceptance: float, rows: int, context: int, cost: float
    ) -> Pace:
        key = target.kind, acceptance, rows, context, cost
        if key in self._rehearsed:
            return self._rehearsed[key]
        costs, host = target.costs, self.host
        plain_s = step_seconds(costs.exact, host, rows, rows * context)
        in_context = _InContext(costs.exact, "", costs.on_gpu, context=context)
        step = Costs(PassCosts([(1, cost * plain_s), (2, cost * plain_s)]), "", on_gpu=True)
        budget = max(target.limits.max_batch_tokens, rows + 1)
        pair = PairSpec(
            ReplicaSpec(in_context, max_running_requests=rows, max_batch_tokens=budget),
            ReplicaSpec(step),
            host=host,
            drafter_host=Host(0, 0, 0, 0),  # which is in `cost`
        )
        # A few short answers may be far easier or harder than the mean, so take the typical ones.
        tokens = max(_FEWEST_TOKENS, round(_MOST_TOKENS / math.sqrt(rows)))
        seeds = range(rows + _SPARE_SCRIPTS)
        scripts = [synthetic(_PROMPT_TOKENS, tokens, acceptance, seed) for seed in seeds]
        scripts.sort(key=lambda each: abs(each.matches - acceptance * tokens))
        borrowing = replace(target.profile.borrowing, compression=Compression.OFF)
        self._rehearsed[key] = _pace_of(rehearse(scripts[:rows], pair, borrowing, rows), plain_s)
        return self._rehearsed[key]


class _InContext(Costs, frozen=True):
    """Charges every row for a prompt that a rehearsal then need not wait for."""

    context: int = 0

    def seconds(self, plan: Plan) -> float:
        exact, tokens = self.exact, int(plan.counts.sum())
        return exact.seconds(Shape(tokens, self.context * len(plan.slots), self.context * tokens))


def _between_powers_of_two(value: float) -> list[tuple[float, float]]:
    """Its neighbours, with the weights that give a straight line between them."""
    below = 2.0 ** math.floor(math.log2(value))
    beyond = value / below - 1
    return [(below, 1 - beyond), (2 * below, beyond)] if beyond else [(below, 1.0)]


def _pace_of(rehearsal: Rehearsal, plain_s: float) -> Pace:
    """From the rounds in which every row decodes, once the controller has settled."""
    replies, summary = rehearsal.replies, rehearsal.summary
    first_s = max(reply.chunks[0].at_s for reply in replies)
    last_s = min(reply.chunks[-2].at_s for reply in replies)  # an answer's last round is cut short
    settled_s = first_s + _SETTLING_SHARE * (last_s - first_s)
    start_s = max(chunk.at_s for chunk in replies[0].chunks if chunk.at_s <= settled_s)
    chunks = [c for reply in replies for c in reply.chunks if start_s < c.at_s <= last_s]
    if not chunks or not summary.rounds:
        return PLAIN_PACE
    row_rounds = sum(len(reply.chunks) - 1 for reply in replies)
    return Pace(
        tokens=sum(chunk.tokens for chunk in chunks) / len(chunks),
        stretch=(last_s - start_s) / (len(chunks) / len(replies)) / plain_s,
        width=1 + summary.drafted / row_rounds,
        drafted=summary.rounds / row_rounds,
        drafter_share=rehearsal.drafter_busy_share,
    )
