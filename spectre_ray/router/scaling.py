"""How many replicas a model should have, with lending in mind.

`demands` looks at the whole fleet and says what lending asks of each model. `wanted_replicas`
adds one model's own requests. Both are pure; Serve adds the bounds and the delays.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from spectre_ray.controller.controller import Policy
from spectre_ray.router.eligibility import cannot_borrow, cannot_lend, cannot_pair
from spectre_ray.router.reports import Profile
from spectre_ray.router.snapshot import Pair, Snapshot

LOOK_BACK_S = 10.0
"""Over which a model's own requests are averaged."""

BORROW_WAIT_S = 120.0
"""How long a saturated target waits for a drafter to start, before it scales after all."""

_WAKING_REQUESTS, _KEEPING_REQUESTS = 0.5, 0.1  # a target's sustained load
_MOST_RELIEF = 2.0  # the overload that drafts can be hoped to absorb
_LEAST_SPEED_UP = 1.1
_TRACE = 0.02  # of a replica; averages never quite fall to zero


class Pool(Struct, frozen=True):
    """A model that scales by this policy. It is known even while it has no replica."""

    profile: Profile
    most: int


class Demand(Struct, frozen=True):
    """What lending asks of one model."""

    drafting: float = 0.0  # replicas' worth of draft work
    least: int = 0  # replicas, so that enough of them are free to lend
    wanted_by: str | None = None  # a model that lacks a drafter, and would get one of these
    awaits_drafter: bool = False


def usual_target_requests(on_gpu: bool) -> float:
    """About where a pass stops being bound by memory, so that each further request slows all."""
    return 32.0 if on_gpu else 4.0


def wanted_replicas(requests: float, running: int, target_requests: float, demand: Demand) -> int:
    """`requests` are the model's own, in flight or queued, averaged."""
    own = requests / target_requests
    if demand.awaits_drafter and own <= _MOST_RELIEF * running:
        own = min(own, running)
    load = own + demand.drafting
    return max(math.ceil(load - _TRACE), int(load > 0), demand.least)


def demands(
    snapshot: Snapshot, pairings: Collection[Pair], pools: Mapping[str, Pool]
) -> dict[str, Demand]:
    found = dict.fromkeys(pools, Demand()) | _of_lent(snapshot, pairings)
    counts = Counter(profile.model for profile in snapshot.profiles.values())
    growable = [pool.profile for name, pool in pools.items() if counts[name] < pool.most]
    paired = {id_ for pair in pairings for id_ in pair}
    lacking: defaultdict[str, list[Profile]] = defaultdict(list)
    for id_, target in snapshot.profiles.items():
        load = snapshot.loads[id_]
        could_gain = not load.is_compute_bound and not cannot_borrow(target, snapshot.overrides)
        if id_ not in paired and could_gain and load.sustained_requests > _WAKING_REQUESTS:
            lacking[target.model].append(target)

    unserved: Counter[str] = Counter()
    for model, (target, *others) in lacking.items():
        able = [d for d in growable if not cannot_pair(target, d) and _pays(snapshot, target, d)]
        if able:
            gamma = target.borrowing.gamma
            best = max(able, key=lambda drafter: snapshot.expect(target, drafter).gain(gamma))
            unserved[best.model] += 1 + len(others)
            least = counts[best.model] + math.ceil(unserved[best.model] / best.max_targets)
            found[best.model] = replace(found[best.model], least=least, wanted_by=model)
            found[model] = replace(found.get(model, Demand()), awaits_drafter=True)
    return {name: found[name] for name in pools}


def _of_lent(snapshot: Snapshot, pairings: Collection[Pair]) -> dict[str, Demand]:
    """A spare drafter that is paired ahead of load does no work, and may go to sleep."""
    served: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairings:
        target, drafter = snapshot.profiles[pair.target], snapshot.profiles[pair.drafter]
        is_busy = snapshot.loads[target.id].sustained_requests > _KEEPING_REQUESTS
        if is_busy and _pays(snapshot, target, drafter):
            served[drafter.model].append(pair)
    lent = {pair.drafter for pair in pairings}
    withheld = Counter(
        profile.model
        for id_, profile in snapshot.profiles.items()
        if cannot_lend(profile, snapshot.loads[id_], id_ in lent, snapshot.overrides)
    )
    found = {}
    for model, pairs in served.items():
        work = sum(snapshot.loads[id_].lent_share for id_ in {pair.drafter for pair in pairs})
        seats = len({p.target for p in pairs}) / snapshot.profiles[pairs[0].drafter].max_targets
        found[model] = Demand(work, least=withheld[model] + math.ceil(seats))
    return found


def _pays(snapshot: Snapshot, target: Profile, drafter: Profile) -> bool:
    """The paper's policies draft whatever it costs. `auto` would leave a poor drafter unused."""
    if snapshot.overrides.policy(target.model, target.borrowing.policy) is not Policy.AUTO:
        return True
    length, cost = snapshot.expect(target, drafter)
    return length / (1 + (target.borrowing.gamma - 1) * cost) > _LEAST_SPEED_UP


class Patience:
    """Ends a target's wait for a drafter that does not come, for lack of a node perhaps."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def limit(self, found: Mapping[str, Demand], now: float) -> dict[str, Demand]:
        waiting = [name for name, demand in found.items() if demand.awaits_drafter]
        self._since = {name: self._since.get(name, now) for name in waiting}
        tired = [name for name in waiting if now >= self._since[name] + BORROW_WAIT_S]
        return dict(found) | {name: replace(found[name], awaits_drafter=False) for name in tired}
