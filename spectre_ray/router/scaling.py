"""How many replicas a model should have, with lending in mind.

`demands` looks at the whole fleet and says what lending asks of each model. `wanted_replicas`
adds one model's own requests. Both are pure; Serve adds the bounds and the delays.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.router.eligibility import cannot_borrow, cannot_lend, cannot_pair
from spectre_ray.router.market import INCUMBENCY, MAX_LENT_SHARE
from spectre_ray.router.reports import Profile
from spectre_ray.router.snapshot import Pair, Snapshot

LOOK_BACK_S = 10.0
"""Over which a model's own requests are averaged."""

BORROW_WAIT_S = 120.0
"""How long a saturated target waits for a drafter to start, before it scales after all."""

GIVE_UP_S = 600.0
"""How long a drafter is wanted in vain before it is left alone, for as long again."""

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


def wanted_replicas(requests: float, count: int, target_requests: float, demand: Demand) -> int:
    """`requests` are the model's own, averaged. `count` includes replicas that are starting."""
    own = requests / target_requests
    if demand.awaits_drafter and own <= _MOST_RELIEF * count:
        own = min(own, count)
    load = own + demand.drafting
    return max(math.ceil(load - _TRACE), int(load > 0), demand.least)


def demands(
    snapshot: Snapshot, pairings: Collection[Pair], pools: Mapping[str, Pool]
) -> dict[str, Demand]:
    found = dict.fromkeys(pools, Demand()) | _of_lent(snapshot, pairings)
    own = defaultdict(list)
    for id_, profile in snapshot.profiles.items():
        own[profile.model].append(snapshot.loads[id_].sustained_requests)
    # A new replica gets its share of the model's requests, which must leave it free to lend.
    growable = [
        pool.profile
        for name, pool in pools.items()
        if len(own[name]) < pool.most
        and sum(own[name]) / (len(own[name]) + 1) <= (pool.profile.max_own_requests or 3)
    ]

    unserved: Counter[str] = Counter()
    for model, lacking in _lacking(snapshot, pairings).items():
        target, gain_to_beat = min(lacking, key=lambda each: each[1])
        gains = {
            drafter.model: _gain(snapshot, target, drafter)
            for drafter in growable
            if not cannot_pair(target, drafter) and _pays(snapshot, target, drafter)
        }
        if max(gains.values(), default=0) > gain_to_beat:
            best = max(gains, key=gains.__getitem__)
            unserved[best] += sum(gains[best] > each for _, each in lacking)
            least = len(own[best]) + math.ceil(unserved[best] / pools[best].profile.max_targets)
            found[best] = replace(found[best], least=least, wanted_by=model)
            found[model] = replace(found.get(model, Demand()), awaits_drafter=True)
    return {name: found[name] for name in pools}


def _lacking(
    snapshot: Snapshot, pairings: Collection[Pair]
) -> dict[str, list[tuple[Profile, float]]]:
    """By model: busy targets with no drafter that pays, and the gain that would displace theirs."""
    held, lent = defaultdict(list), {pair.drafter for pair in pairings}
    for pair in pairings:
        held[pair.target].append(snapshot.profiles[pair.drafter])
    lacking = defaultdict(list)
    for id_, target in snapshot.profiles.items():
        load = snapshot.loads[id_]
        if (
            load.sustained_requests > _WAKING_REQUESTS
            and not (load.is_compute_bound or id_ in lent)
            and not cannot_borrow(target, snapshot.overrides)
            and not any(_pays(snapshot, target, drafter) for drafter in held[id_])
        ):
            gain = max((_gain(snapshot, target, drafter) for drafter in held[id_]), default=0)
            lacking[target.model].append((target, INCUMBENCY * gain))
    return lacking


def _of_lent(snapshot: Snapshot, pairings: Collection[Pair]) -> dict[str, Demand]:
    """A drafter whose target is idle, or has no use for it, does no work and may go to sleep."""
    served: defaultdict[str, list[Pair]] = defaultdict(list)
    for pair in pairings:
        target, drafter = snapshot.profiles[pair.target], snapshot.profiles[pair.drafter]
        load = snapshot.loads[target.id]
        is_unused = load.is_compute_bound and snapshot.loads[drafter.id].lent_share < _TRACE
        is_busy = load.sustained_requests > _KEEPING_REQUESTS
        if is_busy and not is_unused and _pays(snapshot, target, drafter):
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
        targets = len({pair.target for pair in pairs})
        seats = math.ceil(targets / snapshot.profiles[pairs[0].drafter].max_targets)
        # A look-ahead keeps busy whatever drafters it is given, so only one each is paid for.
        found[model] = Demand(min(work / MAX_LENT_SHARE, targets), least=withheld[model] + seats)
    return found


def _gain(snapshot: Snapshot, target: Profile, drafter: Profile) -> float:
    return snapshot.expect(target, drafter).gain(target.borrowing.gamma)


def _pays(snapshot: Snapshot, target: Profile, drafter: Profile) -> bool:
    """The paper's policies draft whatever it costs. `auto` would leave a poor drafter unused."""
    if snapshot.overrides.policy(target.model, target.borrowing.policy) is not Policy.AUTO:
        return True
    length, cost = snapshot.expect(target, drafter)
    return length / (1 + (target.borrowing.gamma - 1) * cost) > _LEAST_SPEED_UP


class Patience:
    """Ends the wait for a drafter that does not come: it has no node, or fails to start."""

    def __init__(self) -> None:
        self._awaiting_since: dict[str, float] = {}
        self._wanted_since: dict[tuple[str, int], float] = {}
        self._given_up_at: dict[str, float] = {}

    def hopeful(self, pools: Mapping[str, Pool], now: float) -> dict[str, Pool]:
        """A pool that was given up on cannot grow for a while, so the next best is woken.

        That also lets it fall to zero, without which Serve would not try a failed one again.
        """
        self._given_up_at = {n: at for n, at in self._given_up_at.items() if now < at + GIVE_UP_S}
        resting = self._given_up_at.keys() & pools.keys()
        return dict(pools) | {name: replace(pools[name], most=0) for name in resting}

    def limit(self, found: Mapping[str, Demand], now: float) -> dict[str, Demand]:
        wanted = [(name, demand.least) for name, demand in found.items() if demand.wanted_by]
        self._wanted_since = {key: self._wanted_since.get(key, now) for key in wanted}
        overdue = [key for key in wanted if now >= self._wanted_since[key] + GIVE_UP_S]
        self._given_up_at |= {name: now for name, _ in overdue}

        waiting = [name for name, demand in found.items() if demand.awaits_drafter]
        self._awaiting_since = {name: self._awaiting_since.get(name, now) for name in waiting}
        tired = [name for name in waiting if now >= self._awaiting_since[name] + BORROW_WAIT_S]
        return dict(found) | {name: replace(found[name], awaits_drafter=False) for name in tired}
