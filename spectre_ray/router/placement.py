"""Who drafts for whom: a pure function from a snapshot and the current pairings to new ones.

Drafters are dealt out one at a time, each to the target with the most requests per drafter.
A busy target left without then shares one, and what is still free goes to idle targets.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spectre_ray.router.eligibility import cannot_borrow, cannot_lend, cannot_pair
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load, Profile

_INCUMBENCY = 1.5  # how much better a newcomer must be, so that noise moves nothing
_BUSY_REQUESTS, _STILL_BUSY_REQUESTS = 0.3, 0.1
_SLOWER_TOLERATED = 1.5  # a round waits for its slowest drafter
_MAX_LENT_SHARE = 0.8
_PRIOR_ACCEPTANCE = 0.7
_FAILING_DISCOUNT = 0.01


class Pair(NamedTuple):
    target: str
    drafter: str


class Experience(NamedTuple):
    """What one model's drafts have been worth to another."""

    accepted_length: float  # L
    step_cost: float  # T_D / T_T


@dataclass(frozen=True)
class Snapshot:
    profiles: Mapping[str, Profile]  # by replica id
    loads: Mapping[str, Load]
    overrides: Overrides = field(default_factory=Overrides)
    experience: Mapping[Pair, Experience] = field(default_factory=dict)  # by model names
    failing: Collection[Pair] = ()  # whose breaker has lately tripped


@dataclass(frozen=True)
class Placement:
    pairings: dict[Pair, str]  # each with its reason
    unpaired: dict[str, str]  # why a replica neither borrows nor lends


def expected_length(acceptance: float, gamma: int) -> float:
    """L, if each token is accepted with that chance."""
    return sum(acceptance**i for i in range(gamma))


def place(snapshot: Snapshot, current: Collection[Pair]) -> Placement:
    deal = _Deal(snapshot, current)
    targets = [p for p in snapshot.profiles.values() if not cannot_borrow(p, snapshot.overrides)]
    targets.sort(key=lambda target: (-target.weight_bytes, deal.lacked_drafter(target), target.id))
    busy = [target for target in targets if deal.wants_another(target)]

    queue = [(-deal.claim(target), rank) for rank, target in enumerate(busy)]
    heapq.heapify(queue)
    while queue:
        _, rank = heapq.heappop(queue)
        target = busy[rank]
        if deal.give(target, "the best free drafter for its load") and deal.wants_another(target):
            heapq.heappush(queue, (-deal.claim(target), rank))
    for target in sorted(busy, key=lambda target: -deal.claim(target, shared=True)):
        if not deal.drafters_of[target.id]:
            deal.give(target, "shared, as no drafter is free", shared=True)
    for target in targets:
        if not deal.drafters_of[target.id]:
            deal.give(target, "a spare drafter, paired ahead of load")

    alone = [p for p in snapshot.profiles.values() if not deal.has_role(p)]
    return Placement(deal.pairings, {profile.id: deal.why_unpaired(profile) for profile in alone})


class _Deal:
    def __init__(self, snapshot: Snapshot, current: Collection[Pair]) -> None:
        self.pairings: dict[Pair, str] = {}
        self.drafters_of: defaultdict[str, list[Profile]] = defaultdict(list)
        self._targets_of: defaultdict[str, list[Profile]] = defaultdict(list)
        self._snapshot = snapshot
        self._held: defaultdict[str, set[str]] = defaultdict(set)
        self._holders: defaultdict[str, list[Profile]] = defaultdict(list)
        for pair in current:
            self._held[pair.target].add(pair.drafter)
            holder = snapshot.profiles.get(pair.target)
            if holder and not cannot_borrow(holder, snapshot.overrides):
                self._holders[pair.drafter].append(holder)
        self._was_lent = {pair.drafter for pair in current}
        self._withheld = {
            id_: cannot_lend(
                profile, snapshot.loads[id_], id_ in self._was_lent, snapshot.overrides
            )
            for id_, profile in snapshot.profiles.items()
        }

    def has_role(self, replica: Profile) -> bool:
        return bool(self.drafters_of[replica.id] or self._targets_of[replica.id])

    def lacked_drafter(self, target: Profile) -> bool:
        return not self._held[target.id]

    def wants_another(self, target: Profile) -> bool:
        """Each drafter needs a request of its own to work on."""
        count = len(self.drafters_of[target.id])
        if self._is_keeping(target):
            return self._demand(target) > count + _STILL_BUSY_REQUESTS
        return self._demand(target) > count * _INCUMBENCY + _BUSY_REQUESTS

    def claim(self, target: Profile, *, shared: bool = False) -> float:
        is_incumbent = self._is_keeping(target) and (shared or not self._is_guest(target))
        return self._need(target) * (_INCUMBENCY if is_incumbent else 1)

    def give(self, target: Profile, reason: str, *, shared: bool = False) -> bool:
        if self._targets_of[target.id]:
            return False
        candidates = [
            drafter
            for drafter in self._snapshot.profiles.values()
            if self._is_available(target, drafter, shared)
        ]
        if not candidates:
            return False
        drafter = max(candidates, key=lambda drafter: self._rank(target, drafter))
        length, cost = self._expect(target, drafter)
        known = Pair(target.model, drafter.model) in self._snapshot.experience
        self.pairings[Pair(target.id, drafter.id)] = (
            f"{reason} ({'measured' if known else 'assumed'}: "
            f"accepted length {length:.1f}, a draft step costs {cost:.0%} of a pass)"
        )
        self.drafters_of[target.id].append(drafter)
        self._targets_of[drafter.id].append(target)
        return True

    def why_unpaired(self, target: Profile) -> str:
        if reason := cannot_borrow(target, self._snapshot.overrides):
            return reason
        obstacles = {
            f"{other.model} {self._obstacle(target, other) or 'is lent to a target with more need'}"
            for other in self._snapshot.profiles.values()
            if other.id != target.id
        }
        return "no drafter: " + ("; ".join(sorted(obstacles)[:8]) or "there is no other replica")

    def _demand(self, target: Profile) -> float:
        load = self._snapshot.loads[target.id]
        return load.requests * (1 + (load.gpu_utilization or 0))

    def _need(self, target: Profile) -> float:
        return self._demand(target) / (len(self.drafters_of[target.id]) + 1)

    def _is_guest(self, target: Profile) -> bool:
        """Whether all it has is a share in a drafter that was dealt to a target with several."""
        held = self._held[target.id]
        return len(held) == 1 and any(
            len(self._held[holder.id]) > 1 for id_ in held for holder in self._holders[id_]
        )

    def _is_defended(self, target: Profile, drafter: Profile) -> bool:
        """Trading up needs a wide margin, or two targets would swap on every ripple of load."""
        margin = _INCUMBENCY if self._is_keeping(target) else 1
        return any(
            self._is_keeping(holder)
            and self.wants_another(holder)
            and self.claim(holder) * margin > self._need(target)
            and not self._obstacle(holder, drafter)
            for holder in self._holders[drafter.id]
        )

    def _is_keeping(self, target: Profile) -> bool:
        """Whether one more drafter would be no more than it has now."""
        return len(self.drafters_of[target.id]) < len(self._held[target.id])

    def _obstacle(self, target: Profile, drafter: Profile) -> str | None:
        borrowing = "is borrowing" if self.drafters_of[drafter.id] else None
        return cannot_pair(target, drafter) or self._withheld[drafter.id] or borrowing

    def _is_available(self, target: Profile, drafter: Profile, shared: bool) -> bool:
        if drafter.id == target.id or self._obstacle(target, drafter):
            return False
        is_held, sharers = drafter.id in self._held[target.id], len(self._targets_of[drafter.id])
        if shared:
            has_time = is_held or self._snapshot.loads[drafter.id].lent_share < _MAX_LENT_SHARE
            return has_time and sharers < drafter.max_targets
        if first := next(iter(self.drafters_of[target.id]), None):
            # By size, since what was measured depends on the batch that each drafter had.
            is_slower = drafter.weight_bytes > _SLOWER_TOLERATED * first.weight_bytes
            if is_slower or Pair(target.id, drafter.id) in self._snapshot.failing:
                return False
        return sharers == 0 and (is_held or not self._is_defended(target, drafter))

    def _expect(self, target: Profile, drafter: Profile) -> Experience:
        length = expected_length(_PRIOR_ACCEPTANCE, target.borrowing.gamma)
        prior = Experience(length, drafter.weight_bytes / target.weight_bytes)
        return self._snapshot.experience.get(Pair(target.model, drafter.model), prior)

    def _rank(self, target: Profile, drafter: Profile) -> tuple[float, bool, bool, int, str]:
        """First by the target's seconds saved per drafter-second: (L−1)·T_T / ((γ−1)·T_D)."""
        length, cost = self._expect(target, drafter)
        gain = max(length - 1, 0.01) / ((target.borrowing.gamma - 1) * cost)
        if drafter.id in self._held[target.id]:
            gain *= _INCUMBENCY
        if Pair(target.id, drafter.id) in self._snapshot.failing:
            gain *= _FAILING_DISCOUNT
        is_local, is_unclaimed = drafter.node == target.node, drafter.id not in self._was_lent
        return gain, is_unclaimed, is_local, -len(self._targets_of[drafter.id]), drafter.id
