"""What pairings cost both ends: a target's wait for a step, and a drafter's time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from spectre_ray.emulation.costs import Host
from spectre_ray.engine.plan import Shape
from spectre_ray.speculation.compression import compressed_length
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.tools.sim.fleet.paces import step_seconds
from spectre_ray.tools.sim.fleet.replica import DraftLoad, DraftSupply, SimulatedReplica
from spectre_ray.tools.sim.specs import ModelSpec

_MOST_OPENING = 0.9  # of a drafter's time
_CHAINED_STEPS = Borrowing.gamma - 1


def settle(
    drafters_of: Mapping[SimulatedReplica, Sequence[SimulatedReplica]], host: Host, period_s: float
) -> dict[tuple[SimulatedReplica, SimulatedReplica], float]:
    """Sets each target's supply and each drafter's load. Returns each pairing's T_D / T_T."""
    parts: defaultdict[SimulatedReplica, list[DraftLoad]] = defaultdict(list)
    for target, drafters in drafters_of.items():
        for drafter, load in _loads(target, drafters, host, period_s):
            parts[drafter].append(load)

    step_of, share_of = {}, {}
    for drafter, loads in parts.items():
        drafter.is_lent, drafter.draft_load = True, _together(loads)
        if (share := _allowed_share(drafter, host)) < 1:
            drafter.draft_load = DraftLoad(*(share * figure for figure in drafter.draft_load))
        step_of[drafter], share_of[drafter] = _step_s(drafter, host), share

    step_costs: dict[tuple[SimulatedReplica, SimulatedReplica], float] = {}
    for target, drafters in drafters_of.items():
        target.supply = DraftSupply(
            step_s=max(step_of[drafter] for drafter in drafters),
            acceptance=min(drafter.model.acceptance for drafter in drafters),
            share=sum(share_of[drafter] for drafter in drafters) / len(drafters),
        )
        if rows := target.batch.rows:
            pass_s = step_seconds(target.model.costs.exact, host, rows, target.batch.context)
            step_costs |= {(target, drafter): step_of[drafter] / pass_s for drafter in drafters}
    return step_costs


def _allowed_share(drafter: SimulatedReplica, host: Host) -> float:
    """Of the rows that its targets would give it."""
    costs, batch, load = drafter.model.costs.exact, drafter.batch, drafter.draft_load
    if not batch.rows:
        return 1.0
    alone_s = step_seconds(costs, host, batch.rows, batch.context)
    joined_s = step_seconds(costs, host, batch.rows + load.rows, batch.context + load.context)
    tokens_per_s = load.drafting / joined_s + (1 - load.drafting - load.opening) / alone_s
    spare_s = drafter.model.lending.allowed_token_s(alone_s) - alone_s
    return spare_s / max(1 / tokens_per_s - alone_s, spare_s)


def _loads(
    target: SimulatedReplica, drafters: Sequence[SimulatedReplica], host: Host, period_s: float
) -> Iterable[tuple[SimulatedReplica, DraftLoad]]:
    """A target spreads its requests evenly over its drafters."""
    batch, count = target.batch, len(drafters)
    rows, used = batch.rows / count, min(1.0, batch.rows / count)
    context = batch.context / batch.rows if batch.rows else 0.0
    for drafter in drafters:
        compresses = _compresses(target, drafter.model, host, math.ceil(rows), context)
        window, costs = drafter.profile.window, drafter.model.costs.exact

        def seen(tokens: float, window: int = window, compresses: bool = compresses) -> float:
            return int(compressed_length(round(tokens), window)) if compresses else tokens

        opening_s = sum(
            costs.seconds(Shape(tokens * (1 - costs.head_share), tokens, tokens * tokens / 2))
            for tokens in map(seen, batch.admitted)
        )
        opening = opening_s / count / period_s
        yield drafter, DraftLoad(used * target.drafter_share, opening, rows, rows * seen(context))


def _compresses(
    target: SimulatedReplica, drafter: ModelSpec, host: Host, rows: int, context: float
) -> bool:
    borrowing, batch = target.profile.borrowing, target.batch
    if borrowing.compression is not Compression.AUTO or not rows:
        return borrowing.compression is Compression.ON
    step_s = step_seconds(drafter.costs.exact, host, rows, rows * context)
    pass_s = step_seconds(target.model.costs.exact, host, batch.rows, batch.context)
    return context > drafter.profile.window or borrowing.gamma * step_s > pass_s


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


def _step_s(drafter: SimulatedReplica, host: Host) -> float:
    """Own decodes ride in it, and prefill of either kind holds it up."""
    costs, batch, load = drafter.model.costs, drafter.batch, drafter.draft_load
    rows, context = max(1.0, load.rows) + batch.rows, load.context + batch.context
    held_up = min(_MOST_OPENING, load.opening + drafter.prefill_share)
    steps = _CHAINED_STEPS if costs.on_gpu else 1
    return step_seconds(costs.exact, host, rows, context, steps) / (1 - held_up)
