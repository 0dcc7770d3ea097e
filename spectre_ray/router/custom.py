"""Policies of a user's own: what they are shown, and what is made of their answers.

The three snapshots' fields are public. docs/policies.md describes them.
"""

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from spectre_ray.router.eligibility import cannot_borrow, cannot_pair
from spectre_ray.router.placement import Placement, place
from spectre_ray.router.prices import price_of
from spectre_ray.router.reports import Profile
from spectre_ray.router.sandbox import Fault, PolicyError, Question, Sandbox
from spectre_ray.router.scaling import Demand, Pool, wanted_replicas
from spectre_ray.router.snapshot import Pair, Snapshot

_MOST_PAIRS = 100_000
_FIRST_REST_S, _LONGEST_REST_S = 10.0, 600.0


@dataclass(frozen=True)
class ReplicaSnapshot:
    id: str
    model: str
    node: str
    price: float
    requests: float
    busy_share: float
    lent_share: float
    speed_up: float
    is_draining: bool
    drafters: tuple[str, ...]
    candidates: tuple[str, ...]
    max_targets: int


@dataclass(frozen=True)
class ModelSnapshot:
    name: str
    count: int
    min: int
    max: int
    requests: float
    target_requests: float
    replicas: tuple[ReplicaSnapshot, ...]
    suggested: int

    def checked(self, answer: Any) -> int:
        is_number = isinstance(answer, numbers.Real) and not isinstance(answer, bool)
        if not (is_number and 0 <= answer < math.inf):
            raise ValueError(f"it returned {answer!r:.60}; return a number of replicas")
        return min(math.ceil(answer), self.max)


@dataclass(frozen=True)
class FleetSnapshot:
    replicas: tuple[ReplicaSnapshot, ...]
    suggested: tuple[tuple[str, str], ...]

    def checked(self, answer: Any) -> list[Pair]:
        ids, way_out = {each.id for each in self.replicas}, "return (target id, drafter id) pairs"
        if not hasattr(answer, "__iter__"):
            raise ValueError(f"it returned {answer!r:.60}; {way_out}")
        pairs = list(islice(answer, _MOST_PAIRS))
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and ids.issuperset(pair)):
                raise ValueError(f"it returned {pair!r:.100}; {way_out}")
        return [Pair(*map(str, pair)) for pair in pairs]


class Advice(NamedTuple):
    """A policy that has failed is left out."""

    pairs: list[Pair] | None = None
    counts: Mapping[str, int] = {}
    faults: Mapping[str, str] = {}  # by function


class OwnPolicies:
    """`consult` may wait for seconds, so a router calls it from a thread."""

    def __init__(self, placement: str) -> None:
        self.placement = None if placement == "default" else placement
        self._sandboxes: dict[str, Sandbox] = {}
        self._resting: dict[str, tuple[float, float, Fault]] = {}  # until when, for how long, why

    def load(self, function: str) -> Sandbox:
        if function not in self._sandboxes:
            self._sandboxes[function] = Sandbox(function)
        return self._sandboxes[function]

    def close(self, but: Collection[str | None] = ()) -> None:
        for function in self._sandboxes.keys() - set(but):
            self._sandboxes.pop(function).close()

    def consult(
        self,
        snapshot: Snapshot,
        pairings: Collection[Pair],
        pools: Mapping[str, Pool],
        found: Mapping[str, Demand],
        now: float,
    ) -> Advice:
        models_of = defaultdict(list)
        for name, pool in pools.items():
            if pool.is_custom:
                models_of[pool.policy].append(name)
        self.close(but={*models_of, self.placement})
        if not (models_of or self.placement):
            return Advice()

        replicas, pairs, counts, faults = _replicas(snapshot, pairings), None, {}, {}
        if self.placement:
            fleet = FleetSnapshot(replicas, tuple(place(snapshot, pairings).pairings))
            (answer,) = self._ask(self.placement, [fleet], now)
            if isinstance(answer, Fault):
                faults[self.placement] = answer.cause
            else:
                pairs = answer
        for function, names in models_of.items():
            models = [_model(pools[name], replicas, found.get(name, Demand())) for name in names]
            for name, answer in zip(names, self._ask(function, models, now), strict=True):
                if isinstance(answer, Fault):
                    faults.setdefault(function, f"for {name}, {answer.cause}")
                else:
                    counts[name] = answer
        return Advice(pairs, counts, faults)

    def _ask(self, function: str, questions: Sequence[Question], now: float) -> list[Any]:
        until, rest_s, fault = self._resting.get(function, (now, _FIRST_REST_S / 2, None))
        if now >= until:
            try:
                answers = self.load(function).ask(questions)
                self._resting.pop(function, None)
                return answers
            except PolicyError as error:
                self._sandboxes.pop(function, None)
                rest_s, fault = min(2 * rest_s, _LONGEST_REST_S), Fault(str(error))
                self._resting[function] = now + rest_s, rest_s, fault
        return [fault] * len(questions)


def admitted(
    snapshot: Snapshot, pairs: Collection[Pair], current: Collection[Pair], function: str
) -> Placement:
    """In their order, those that break no rule. No policy can get past an allow-list."""
    profiles, was_lent = snapshot.profiles, {pair.drafter for pair in current}
    pairings: dict[Pair, str] = {}
    borrowers, sharers, refusals, skipped = set(), Counter[str](), {}, {}
    for pair in dict.fromkeys(pairs):
        target, drafter = profiles.get(pair.target), profiles.get(pair.drafter)
        if not (target and drafter):
            continue
        if reason := cannot_borrow(target, snapshot.overrides):
            skipped[pair] = f"the target cannot borrow, as {reason}"
            continue
        obstacle = cannot_pair(target, drafter) or snapshot.cannot_lend(
            drafter.id, drafter.id in was_lent
        )
        if target is drafter or drafter.id in borrowers or sharers[target.id]:
            obstacle = "would make one replica both lend and borrow"
        elif sharers[drafter.id] >= drafter.max_targets:
            obstacle = "has its max_targets"
        elif target.outside and target.id in borrowers:
            obstacle = "would be an outside target's second"
        elif pair in snapshot.failing:
            obstacle = "keeps missing its deadlines"
        if obstacle:
            refusals[target.id] = f"no drafter: {function} chose {drafter.id}, which {obstacle}"
            skipped[pair] = f"the drafter {obstacle}"
        else:
            pairings[pair] = f"chosen by {function}"
            borrowers.add(target.id)
            sharers[drafter.id] += 1
    unpaired = {
        id_: cannot_borrow(profile, snapshot.overrides)
        or refusals.get(id_, f"no drafter: {function} has chosen none")
        for id_, profile in profiles.items()
        if not (id_ in borrowers or sharers[id_])
    }
    return Placement(pairings, unpaired, skipped)


def _replicas(snapshot: Snapshot, pairings: Collection[Pair]) -> tuple[ReplicaSnapshot, ...]:
    profiles, lent, held = snapshot.profiles, {p.drafter for p in pairings}, defaultdict(list)
    for pair in pairings:
        if pair not in snapshot.failing:
            held[pair.target].append(pair.drafter)
    lendable = [
        each for id_, each in profiles.items() if not snapshot.cannot_lend(id_, id_ in lent)
    ]
    of_model = {profile.model: profile for profile in profiles.values()}

    @cache
    def candidates(model: str) -> tuple[str, ...]:
        if cannot_borrow(target := of_model[model], snapshot.overrides):
            return ()
        able = [each for each in lendable if not cannot_pair(target, each)]
        able.sort(key=lambda d: (-snapshot.expect(target, d).gain(target.borrowing.gamma), d.id))
        return tuple(each.id for each in able)

    failing = {pair.target for pair in snapshot.failing}

    def usable(target: Profile) -> tuple[str, ...]:
        ids = candidates(target.model)  # one copy for all its replicas, unless some must differ
        if target.id not in failing:
            return ids
        return tuple(id_ for id_ in ids if Pair(target.id, id_) not in snapshot.failing)

    return tuple(
        ReplicaSnapshot(
            id=id_,
            model=profile.model,
            node=profile.node,
            price=price_of(profile.hardware, snapshot.gpu_prices),
            requests=snapshot.loads[id_].sustained_requests,
            busy_share=snapshot.loads[id_].busy_share,
            lent_share=snapshot.loads[id_].lent_share,
            speed_up=snapshot.loads[id_].speed_up,
            is_draining=id_ in snapshot.draining,
            drafters=tuple(held[id_]),
            candidates=usable(profile),
            max_targets=profile.max_targets,
        )
        for id_, profile in sorted(profiles.items())
    )


def _model(pool: Pool, replicas: Sequence[ReplicaSnapshot], demand: Demand) -> ModelSnapshot:
    own = tuple(each for each in replicas if each.model == pool.profile.model)
    requests = round(sum(each.requests for each in own), 2)  # so that it reaches zero
    aim = pool.target_requests or pool.profile.usual_requests
    suggested = wanted_replicas(requests, pool.count, aim, demand)
    bounds = pool.count, pool.least, pool.most
    return ModelSnapshot(pool.profile.model, *bounds, requests, aim, own, suggested)
