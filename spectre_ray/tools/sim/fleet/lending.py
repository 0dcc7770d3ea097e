"""What pairings cost both ends: a target's wait for a step, and a drafter's time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from spectre_ray.engine.plan import Shape
from spectre_ray.speculation.compression import compressed_length
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.tools.sim.fleet.paces import step_seconds
from spectre_ray.tools.sim.fleet.replica import DraftLoad, DraftSupply, SimulatedReplica

_MOST_OPENING = 0.9  # of a drafter's time
_CHAINED_STEPS = Borrowing.gamma - 1

Pairings = Mapping[SimulatedReplica, Sequence[SimulatedReplica]]  # each target's drafters


def settle(
    replicas: Sequence[SimulatedReplica], drafters_of: Pairings
) -> list[tuple[SimulatedReplica, SimulatedReplica, float]]:
    """Sets each target's supply and each drafter's load. Returns each pairing with T_D / T_T."""
    parts: defaultdict[SimulatedReplica, list[DraftLoad]] = defaultdict(list)
    for target, drafters in drafters_of.items():
        for drafter in drafters:
            parts[drafter].append(_load(target, drafter, len(drafters)))
    for replica in replicas:
        replica.supply, replica.draft_load, replica.is_lent = None, DraftLoad(), False
        replica.batch.admitted.clear()

    step_of, share_of = {}, {}
    for drafter, loads in parts.items():
        share_of[drafter] = share = _allowed_share(drafter, load := _together(loads))
        drafter.is_lent, drafter.draft_load = True, DraftLoad(*(share * each for each in load))
        step_of[drafter] = _step_s(drafter)

    step_costs = []
    for target, drafters in drafters_of.items():
        target.supply = DraftSupply(
            step_s=max(step_of[drafter] for drafter in drafters),
            acceptance=min(drafter.model.acceptance for drafter in drafters),
            share=sum(share_of[drafter] for drafter in drafters) / len(drafters),
        )
        if target.batch.rows:
            step_costs += [(target, each, step_of[each] / target.step_s()) for each in drafters]
    for replica in replicas:
        if replica.batch.requests:
            replica.replan()
    return step_costs


def _allowed_share(drafter: SimulatedReplica, load: DraftLoad) -> float:
    """Of the rows that its targets would give it."""
    if not drafter.batch.rows:
        return 1.0
    alone_s, joined_s = drafter.step_s(), drafter.step_s(load.rows, load.context)
    tokens_per_s = load.drafting / joined_s + (1 - load.drafting - load.opening) / alone_s
    spare_s = drafter.model.lending.allowed_token_s(alone_s) - alone_s
    return spare_s / max(1 / tokens_per_s - alone_s, spare_s)


def _load(target: SimulatedReplica, drafter: SimulatedReplica, drafters: int) -> DraftLoad:
    """A target spreads its requests evenly over its `drafters`."""
    batch, costs, window = target.batch, drafter.model.costs.exact, drafter.profile.window
    rows, context = batch.rows / drafters, batch.context / batch.rows if batch.rows else 0.0
    compresses = _compresses(target, drafter, math.ceil(rows), context)

    def seen(tokens: float) -> float:
        return int(compressed_length(round(tokens), window)) if compresses else tokens

    opening_s = sum(
        costs.seconds(Shape(tokens * (1 - costs.head_share), tokens, tokens * tokens / 2))
        for tokens in map(seen, batch.admitted)
    )
    opening = opening_s / drafters / target.env.period_s
    return DraftLoad(min(1.0, rows) * target.drafter_share, opening, rows, rows * seen(context))


def _compresses(
    target: SimulatedReplica, drafter: SimulatedReplica, rows: int, context: float
) -> bool:
    borrowing = target.profile.borrowing
    if borrowing.compression is not Compression.AUTO or not rows:
        return borrowing.compression is Compression.ON
    step_s = step_seconds(drafter.model.costs.exact, drafter.env.host, rows, rows * context)
    return context > drafter.profile.window or borrowing.gamma * step_s > target.step_s()


def _together(loads: Sequence[DraftLoad]) -> DraftLoad:
    """Targets ask independently, and those that ask at once share a step."""
    opening = min(_MOST_OPENING, sum(load.opening for load in loads))
    drafting = 1 - math.prod(1 - min(1.0, load.drafting) for load in loads)
    presence = [load.drafting / drafting if drafting else 1.0 for load in loads]
    return DraftLoad(
        min(drafting, 1 - opening),
        opening,
        sum(share * load.rows for share, load in zip(presence, loads, strict=True)),
        sum(share * load.context for share, load in zip(presence, loads, strict=True)),
    )


def _step_s(drafter: SimulatedReplica) -> float:
    """Own decodes ride in it, and prefill of either kind holds it up."""
    load, steps = drafter.draft_load, _CHAINED_STEPS if drafter.model.costs.on_gpu else 1
    held_up = min(_MOST_OPENING, load.opening + drafter.prefill_share)
    return drafter.step_s(max(1.0, load.rows), load.context, steps) / (1 - held_up)
