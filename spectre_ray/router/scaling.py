"""How many replicas a model should have, with lending in mind.

`demands` looks at the whole fleet, and buys a drafter where the target replicas that it saves cost
more. `wanted_replicas` adds one model's own requests. Both are pure; Serve adds bounds and delays.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.router.eligibility import cannot_borrow, cannot_pair, own_requests_limit
from spectre_ray.router.market import INCUMBENCY, MAX_LENT_SHARE
from spectre_ray.router.prices import price_of
from spectre_ray.router.reports import Load, Profile
from spectre_ray.router.sizing import ModelLoad
from spectre_ray.router.snapshot import LEAST_SPEED_UP, Experience, Pair, Snapshot

LOOK_BACK_S = 10.0
"""Over which a model's own requests are averaged."""

BORROW_WAIT_S = 120.0
"""How long a saturated target waits for a drafter to start, before it scales after all."""

GIVE_UP_S = 600.0
"""How long a drafter is wanted in vain before it is left alone, for as long again."""

_WAKING_REQUESTS, _KEEPING_REQUESTS = 0.5, 0.1  # a target's sustained load
_MOST_RELIEF = 2.0  # the overload that drafts can be hoped to absorb
_MARGIN = 1.2  # by which a new drafter must be worth its price, and an old one may fall short
_USUAL_LENT_SHARE = 0.2  # for each target, until it is measured
_LINGERING = 0.9  # of its down delay, for which a request surely keeps a model awake
_SHRINKING_MARGIN = 1.2  # the same requests are more work in the larger batches of fewer replicas
_TRACE = 0.02  # of a replica; averages never quite fall to zero


class Pool(Struct, frozen=True):
    """A model with a range of replicas. It is known even while it has none."""

    profile: Profile
    most: int
    least: int = 0
    target_requests: float | None = None
    policy: str = "lending"
    count: int = 0  # running or starting
    down_delay_s: float = 0.0

    @property
    def is_custom(self) -> bool:
        return self.policy not in ("lending", "stock")


class Demand(Struct, frozen=True):
    """What the router asks of one model."""

    least: int = 0  # replicas, so that enough of them are free to lend
    wanted_by: str | None = None  # a model that would get one of these, were there another
    awaits_drafter: bool = False
    needed: float | None = None  # replicas for its latency target
    relieved: float | None = None  # the same, once the drafter has come
    chosen: int | None = None  # by a policy of the user's own


def wanted_replicas(
    requests: float, count: int, target_requests: float, demand: Demand, policy: str = "lending"
) -> int:
    """`requests` are the model's own, averaged. `count` includes replicas that are starting."""
    if policy == "stock":
        return math.ceil(requests / target_requests)
    if policy != "lending":
        return max(count if demand.chosen is None else demand.chosen, requests > 0)
    own = requests / target_requests
    if demand.needed is not None:
        own = max(demand.needed, min(count, _SHRINKING_MARGIN * demand.needed))
    if demand.awaits_drafter and demand.relieved is not None:
        own = min(own, max(count, demand.relieved))
    elif demand.awaits_drafter and own <= _MOST_RELIEF * count:
        own = min(own, count)
    return max(math.ceil(own - _TRACE), int(requests > 0), demand.least)


def demands(
    snapshot: Snapshot, pairings: Collection[Pair], pools: Mapping[str, Pool]
) -> dict[str, Demand]:
    ids = defaultdict(list)
    for id_, profile in snapshot.profiles.items():
        ids[profile.model].append(id_)
    roles = _Roles.of(snapshot, pairings)
    models = {
        n: _Model(snapshot, roles, ids[n], pools.get(n)) for n in dict.fromkeys([*ids, *pools])
    }
    found = {name: Demand(needed=models[name].needed()) for name in pools}
    for name, assigned in _assign(snapshot, roles, list(models.values())).items():
        drafter = models[name]
        if not drafter.can_scale:
            continue
        count = _worth_keeping(drafter, assigned)
        if count > drafter.free:  # asking for one that stays anyway would restart its down delay
            found[name] = replace(found[name], least=drafter.withheld + count)
        if count > drafter.lendable:
            found[name] = replace(found[name], wanted_by=assigned[0].target.profile.model)
            for each in assigned[: count * drafter.profile.max_targets]:
                if not each.has_drafter and (waiting := each.target.profile.model) in pools:
                    relieved = each.target.needed(each.speed_up())
                    found[waiting] = replace(found[waiting], awaits_drafter=True, relieved=relieved)
    return found


class _Roles(NamedTuple):
    drafters_of: Mapping[str, list[Profile]]  # but for those that are draining
    targets_of: Counter[str]

    @classmethod
    def of(cls, snapshot: Snapshot, pairings: Collection[Pair]) -> "_Roles":
        held = defaultdict(list)
        for pair in pairings:
            if pair.drafter not in snapshot.draining:
                held[pair.target].append(snapshot.profiles[pair.drafter])
        return cls(held, Counter(pair.drafter for pair in pairings))


class _Model:
    """In both its roles. A draining replica's work is load, but it is no capacity."""

    def __init__(
        self, snapshot: Snapshot, roles: _Roles, ids: Sequence[str], pool: Pool | None
    ) -> None:
        self.profile = profile = pool.profile if pool else snapshot.profiles[ids[0]]
        self._pool = pool or Pool(profile, 0, least=len(ids), policy="stock")
        self.can_scale = self._pool.policy != "stock"
        self.price = price_of(profile.hardware, snapshot.gpu_prices)
        loads = [snapshot.loads[id_] for id_ in ids]
        self._load = ModelLoad.of(loads)
        self._requests = requests = sum(load.sustained_requests for load in loads)
        self._target_requests = self._pool.target_requests or profile.usual_requests

        self.serving = serving = [id_ for id_ in ids if id_ not in snapshot.draining]
        self.withheld = sum(bool(snapshot.cannot_lend(i, i in roles.targets_of)) for i in serving)
        self.lendable = self.most = self.free = len(serving) - self.withheld
        if self.can_scale:
            own = wanted_replicas(
                requests * (requests > _TRACE),
                0,
                self._target_requests,
                Demand(needed=self.needed()),
            )
            lingering_s = _LINGERING * self._pool.down_delay_s
            lingers = any(e.idle_s is not None and e.idle_s < lingering_s for e in loads)
            awake = max(own, self._pool.least, lingers)
            self.free = min(self.lendable, max(0, awake - self.withheld))
            # A new replica gets its share of the requests, which must leave it free to lend.
            if requests / (len(serving) + 1) <= own_requests_limit(profile, Load()):
                self.most = max(self.most, self._pool.most - self.withheld)
        served = sum(roles.targets_of[id_] for id_ in ids)
        lent_share = sum(load.lent_share for load in loads)
        self.share_each = lent_share / served if served else _USUAL_LENT_SHARE
        self.lent = sum(id_ in roles.targets_of for id_ in ids)

    @property
    def drafter_price(self) -> float:
        """One that reserves nothing must still be worth its cores' time."""
        return self.price or LEAST_SPEED_UP - 1

    def needed(self, speed_up: float | None = None) -> float | None:
        load, target = self._load, self.profile.latency_target
        if not (target and load.plain_token_s):
            return None
        return load.replicas_for(target, speed_up or load.speed_up)

    def saving(self, speed_up: float) -> float:
        """What that speed-up saves for each replica. One that costs nothing gains only speed."""
        if not self.price:
            return speed_up - 1
        saved = self._replicas(1.0) - self._replicas(max(1.0, speed_up))
        return self.price * saved / max(1, len(self.serving))

    def _replicas(self, speed_up: float) -> float:
        needed = self.needed(speed_up)
        if needed is None:
            needed = self._load.replicas_at(self._target_requests, speed_up)
        return max(needed, self._pool.least, 1)


class _Assignment(NamedTuple):
    """Of one busy target replica, to a model that could draft for it."""

    target: _Model
    experience: Experience
    has_drafter: bool  # already, and one that pays

    def speed_up(self, stretch: float = 1.0) -> float:
        return self.experience.speed_up(self.target.profile.borrowing.gamma, stretch)

    def worth(self, stretch: float = 1.0) -> float:
        return self.target.saving(self.speed_up(stretch))


def _assign(
    snapshot: Snapshot, roles: _Roles, models: Sequence[_Model]
) -> dict[str, list[_Assignment]]:
    """Gives each busy target the drafter that saves most after its price, the dearest first.

    A replica that its own users keep awake drafts for nothing.
    """
    assigned: defaultdict[str, list[_Assignment]] = defaultdict(list)
    for target in sorted(models, key=lambda model: -model.saving(_MOST_RELIEF)):
        busy = [id_ for id_ in target.serving if _wants_drafts(snapshot, roles, id_)]
        if not busy or target.saving(_MOST_RELIEF) <= 0:
            continue
        offers = _offers(snapshot, target, models)
        worths = {drafter: each.worth() for drafter, each in offers.items()}
        paying = {drafter.profile.model for drafter in offers}
        for id_ in busy:
            held, load = {each.model for each in roles.drafters_of[id_]}, snapshot.loads[id_]
            may_wake = load.sustained_requests > _WAKING_REQUESTS and not _is_past_help(
                snapshot, id_
            )
            profits = {}
            for drafter, worth in worths.items():
                name, room = drafter.profile.model, drafter.profile.max_targets
                taken = len(assigned.get(name, ()))
                if taken < room * (drafter.most if may_wake else drafter.lendable):
                    price = drafter.drafter_price / room * (taken >= room * drafter.free)
                    profits[drafter] = (worth - price) * (INCUMBENCY if name in held else 1)
            if max(profits.values(), default=0) > 0:
                best = max(profits, key=lambda each: (profits[each], each.lendable))
                assignment = offers[best]._replace(has_drafter=bool(held & paying))
                assigned[best.profile.model].append(assignment)
    return assigned


def _wants_drafts(snapshot: Snapshot, roles: _Roles, id_: str) -> bool:
    is_drafting = any(snapshot.loads[d.id].lent_share > _TRACE for d in roles.drafters_of[id_])
    return (
        snapshot.loads[id_].sustained_requests > _KEEPING_REQUESTS
        and id_ not in roles.targets_of
        and not cannot_borrow(snapshot.profiles[id_], snapshot.overrides)
        and (is_drafting or not _is_past_help(snapshot, id_))
    )


def _is_past_help(snapshot: Snapshot, id_: str) -> bool:
    """Under a latency target, drafts help even where most of the time goes to prefill."""
    return snapshot.loads[id_].is_compute_bound and not snapshot.profiles[id_].latency_target


def _offers(
    snapshot: Snapshot, target: _Model, models: Sequence[_Model]
) -> dict[_Model, _Assignment]:
    profile, gamma = target.profile, target.profile.borrowing.gamma
    # The paper's policies draft whatever it costs. `auto` would leave a poor drafter unused.
    is_thrifty = snapshot.overrides.policy(profile.model, profile.borrowing.policy) is Policy.AUTO
    offers, best_measured = {}, None
    for drafter in sorted(models, key=lambda model: _trial_order(snapshot, profile, model)):
        if not drafter.most or cannot_pair(profile, drafter.profile):
            continue
        known = snapshot.expect(profile, drafter.profile)
        if is_thrifty and not known.pays(gamma):
            continue
        # Or each of many like tails would be woken in turn, on the strength of a guess.
        if known.measured_speed_up:
            best_measured = max(best_measured or known, known, key=lambda e: e.speed_up(gamma))
        elif best_measured:
            known = min(known, best_measured, key=lambda e: e.speed_up(gamma))
        offers[drafter] = _Assignment(target, known, has_drafter=False)
    return offers


def _trial_order(snapshot: Snapshot, target: Profile, drafter: _Model) -> tuple[int, bool]:
    is_measured = Pair(target.model, drafter.profile.model) in snapshot.experience
    return drafter.profile.weight_bytes, not is_measured


def _worth_keeping(drafter: _Model, assigned: Sequence[_Assignment]) -> int:
    """The count whose last replica still pays. A look-ahead would fill more than one each."""

    def stretch(targets: int, count: int) -> float:
        return max(1.0, targets * drafter.share_each / count / MAX_LENT_SHARE)

    now = stretch(len(assigned), drafter.lent) if drafter.lent else 1.0

    def profit(count: int) -> float:
        served = assigned[: count * drafter.profile.max_targets]
        worth = sum(each.worth(stretch(len(served), count) / now) for each in served)
        kept, added = max(0, min(count, drafter.lendable) - drafter.free), count - drafter.lendable
        return worth - drafter.drafter_price * (kept / _MARGIN + max(0, added) * _MARGIN)

    return max(range(min(drafter.most, len(assigned)) + 1), key=profit)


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
