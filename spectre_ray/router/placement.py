"""Who drafts for whom: a pure function from a snapshot and the current pairings to new ones.

Drafters are dealt out one at a time, each to the target with the most requests per drafter.
A busy target left without then shares one, and what is still free goes to idle targets.
Targets outside the fleet get their turn after its own busy ones, as only they know their load.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice

from spectre_ray.router.eligibility import cannot_borrow, cannot_pair
from spectre_ray.router.market import INCUMBENCY, Market
from spectre_ray.router.reports import Profile
from spectre_ray.router.snapshot import Pair, Snapshot

_BUSY_REQUESTS, _STILL_BUSY_REQUESTS = 0.3, 0.1
_OBSTACLES_NAMED = 8


@dataclass(frozen=True)
class Placement:
    pairings: dict[Pair, str]  # each with its reason
    unpaired: dict[str, str]  # why a replica neither borrows nor lends
    skipped: dict[Pair, str] = field(default_factory=dict)  # of a user's choices, and why


def place(snapshot: Snapshot, current: Collection[Pair]) -> Placement:
    deal = _Deal(snapshot, current)
    targets = [p for p in snapshot.profiles.values() if not cannot_borrow(p, snapshot.overrides)]
    targets.sort(key=lambda target: (-target.weight_bytes, deal.lacked_drafter(target), target.id))
    busy = [target for target in targets if deal.wants_another(target)]

    _serve([target for target in busy if not target.outside], deal)
    _serve([target for target in busy if target.outside], deal)
    for target in targets:
        if not deal.has_role(target):
            deal.give(target, "a spare drafter, paired ahead of load")

    alone = [p for p in snapshot.profiles.values() if not deal.has_role(p)]
    return Placement(deal.pairings, {profile.id: deal.why_unpaired(profile) for profile in alone})


def _serve(busy: list[Profile], deal: "_Deal") -> None:
    queue = [(-deal.claim(target), rank) for rank, target in enumerate(busy)]
    heapq.heapify(queue)
    while queue:
        _, rank = heapq.heappop(queue)
        target = busy[rank]
        if deal.give(target, "the best free drafter for its load") and deal.wants_another(target):
            heapq.heappush(queue, (-deal.claim(target), rank))
    for target in sorted(busy, key=lambda target: -deal.claim(target, shared=True)):
        if not deal.drafters_of[target.id]:
            deal.give(target, "shared, as no good drafter is free", shared=True)


class _Deal:
    def __init__(self, snapshot: Snapshot, current: Collection[Pair]) -> None:
        self.pairings: dict[Pair, str] = {}
        self.drafters_of: defaultdict[str, list[Profile]] = defaultdict(list)
        self._targets_of: defaultdict[str, list[Profile]] = defaultdict(list)
        self._snapshot = snapshot
        self._demand = {
            id_: load.requests * (1 + (load.gpu_utilization or 0))
            for id_, load in snapshot.loads.items()
        }
        self._held: defaultdict[str, set[str]] = defaultdict(set)
        self._holders: defaultdict[str, list[Profile]] = defaultdict(list)
        for pair in current:
            self._held[pair.target].add(pair.drafter)
            holder = snapshot.profiles.get(pair.target)
            if holder and not cannot_borrow(holder, snapshot.overrides):
                self._holders[pair.drafter].append(holder)
        was_lent = {pair.drafter for pair in current}
        self._withheld = {
            id_: reason
            for id_ in snapshot.profiles
            if (reason := snapshot.cannot_lend(id_, id_ in was_lent))
        }
        self._market = Market(snapshot, self._held, self._withheld)
        self._defend(was_lent)

    def has_role(self, replica: Profile) -> bool:
        return bool(self.drafters_of[replica.id] or self._targets_of[replica.id])

    def lacked_drafter(self, target: Profile) -> bool:
        return not self._held[target.id]

    def wants_another(self, target: Profile) -> bool:
        """Each drafter needs rows of its own to work on: one on a CPU, and eight on a GPU."""
        if target.outside and self.drafters_of[target.id]:  # its word for its load buys only one
            return False
        count = len(self.drafters_of[target.id]) * target.usual_requests / 4
        if self._is_keeping(target):
            return self._demand[target.id] > count + _STILL_BUSY_REQUESTS
        return self._demand[target.id] > count * INCUMBENCY + _BUSY_REQUESTS

    def claim(self, target: Profile, *, shared: bool = False) -> float:
        is_incumbent = self._is_keeping(target) and (shared or not self._is_guest(target))
        return self._need(target) * (INCUMBENCY if is_incumbent else 1)

    def give(self, target: Profile, reason: str, *, shared: bool = False) -> bool:
        if self._targets_of[target.id]:
            return False
        if shared:
            drafter = self._market.best_shared(target)
        else:
            # Trading up needs a wide margin, or two targets would swap on every ripple of load.
            bid = self._need(target) / (INCUMBENCY if self._is_keeping(target) else 1)
            first = next(iter(self.drafters_of[target.id]), None)
            drafter = self._market.best_free(target, bid, first)
            is_first_of_busy = not first and self.wants_another(target)
            if drafter and is_first_of_busy:
                drafter = None if self._market.would_rather_share(target, drafter) else drafter
        if drafter is None:
            return False
        length, cost, _ = self._snapshot.expect(target, drafter)
        known = Pair(target.model, drafter.model) in self._snapshot.experience
        self.pairings[Pair(target.id, drafter.id)] = (
            f"{reason} ({'measured' if known else 'assumed'}: "
            f"accepted length {length:.1f}, a draft step costs {cost:.0%} of a pass)"
        )
        self.drafters_of[target.id].append(drafter)
        self._targets_of[drafter.id].append(target)
        self._market.take(target, drafter)
        self._defend(self._held[target.id])  # whose claim to them has fallen
        return True

    def why_unpaired(self, target: Profile) -> str:
        if reason := cannot_borrow(target, self._snapshot.overrides):
            return reason
        likeliest = chain(self._smallest[target.vocabulary], self._smallest[None])
        obstacles = {
            other.id: f"{other.model} {self._obstacle(target, other)}"
            for other in islice(likeliest, 2 * _OBSTACLES_NAMED)
            if other.id != target.id
        }
        named = sorted(set(obstacles.values()))[:_OBSTACLES_NAMED]
        return "no drafter: " + ("; ".join(named) or "there is no other replica")

    @cached_property
    def _smallest(self) -> dict[str | None, list[Profile]]:
        """A few replicas of each vocabulary, and under `None` of any."""
        found: defaultdict[str | None, list[Profile]] = defaultdict(list)
        for replica in sorted(self._snapshot.profiles.values(), key=lambda p: p.weight_bytes):
            for key in (replica.vocabulary, None):
                found[key] += [replica] * (len(found[key]) < _OBSTACLES_NAMED)
        return found

    def _obstacle(self, target: Profile, drafter: Profile) -> str:
        taken = "is lent to a target with more need"
        role = "is borrowing" if self.drafters_of[drafter.id] else taken
        return cannot_pair(target, drafter) or self._withheld.get(drafter.id) or role

    def _defend(self, drafters: Collection[str]) -> None:
        """A drafter stays with a holder that still wants it, unless it is outbid."""
        for id_ in drafters:
            if (drafter := self._snapshot.profiles.get(id_)) and not self._targets_of[id_]:
                claims = (
                    self.claim(holder)
                    for holder in self._holders[id_]
                    if not holder.outside
                    and self._is_keeping(holder)
                    and self.wants_another(holder)
                    and not cannot_pair(holder, drafter)
                )
                self._market.defend(id_, max(claims, default=0.0))

    def _need(self, target: Profile) -> float:
        return self._demand[target.id] / (len(self.drafters_of[target.id]) + 1)

    def _is_guest(self, target: Profile) -> bool:
        """Whether all it has is a share in a drafter that was dealt to a target with several."""
        held = self._held[target.id]
        return len(held) == 1 and any(
            len(self._held[holder.id]) > 1 for id_ in held for holder in self._holders[id_]
        )

    def _is_keeping(self, target: Profile) -> bool:
        """Whether one more drafter would be no more than it has now."""
        return len(self.drafters_of[target.id]) < len(self._held[target.id])
