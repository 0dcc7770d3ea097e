"""The order in which waiting requests start, and the choice of a running one to preempt."""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from spectre_ray.engine.generation import Generation
from spectre_ray.engine.request import Tenant

OLDEST_EVERY = 8
"""One in this many of a tenant's starts goes to its oldest request, whatever its priority."""


@dataclass
class _Lane:
    """One tenant's requests, by `_rank`."""

    requests: list[Generation] = field(default_factory=list)
    starts: int = 0

    def first(self) -> Generation:
        if (self.starts + 1) % OLDEST_EVERY:
            return self.requests[0]
        return min(self.requests, key=lambda generation: generation.serial)


class FairQueue:
    """The next turn is that of the tenant who holds least for its weight.

    So tenants share what is held over time, however long their requests are, and one that holds
    nothing is never passed by one that holds something. Ties go by start-time fair queueing.
    """

    def __init__(self) -> None:
        self._lanes: dict[Tenant, _Lane] = {}  # none is empty
        self._turns: dict[Tenant, float] = {}  # in virtual time; a lane's outlives the lane
        self._now = 0.0

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __len__(self) -> int:
        return sum(len(lane.requests) for lane in self._lanes.values())

    def __iter__(self) -> Iterator[Generation]:
        return chain.from_iterable(lane.requests for lane in self._lanes.values())

    def add(self, generation: Generation) -> None:
        if (tenant := generation.request.tenant) not in self._lanes:
            self._lanes[tenant] = _Lane()
            self._turns[tenant] = max(self._now, self._turns.get(tenant, 0.0))
        insort(self._lanes[tenant].requests, generation, key=_rank)

    def first(
        self, holders: Iterable[Generation], but_for: Container[Tenant] = ()
    ) -> Generation | None:
        """`holders` have what these requests wait for."""
        tenants = [tenant for tenant in self._lanes if tenant not in but_for]
        if len(tenants) > 1:
            held = _count(holders)
            tenants.sort(key=lambda tenant: (held[tenant] / tenant.weight, self._turns[tenant]))
        return self._lanes[tenants[0]].first() if tenants else None

    def take(self, generation: Generation) -> None:
        """It starts, which uses up a turn of its tenant's."""
        tenant = generation.request.tenant
        self._now = max(self._now, self._turns[tenant])
        self._turns[tenant] += 1 / tenant.weight
        self._lanes[tenant].starts += 1
        self.remove(generation)

    def remove(self, generation: Generation) -> None:
        requests = self._lanes[tenant := generation.request.tenant].requests
        requests.remove(generation)
        if not requests:
            del self._lanes[tenant]
        if not self._lanes:
            self._turns.clear()


def victim(running: Collection[Generation]) -> Generation:
    """The youngest request of the lowest priority, of the tenant left with most for its weight.

    `running` has the oldest first. That one is spared, so that some request always ends.
    """
    held, (oldest, *others) = _count(running), running

    def cost(generation: Generation) -> tuple[float, int]:
        request = generation.request
        return (held[request.tenant] - 1) / request.tenant.weight, request.priority

    return max(reversed(others), key=cost, default=oldest)


def _count(generations: Iterable[Generation]) -> Counter[Tenant]:
    return Counter(generation.request.tenant for generation in generations)


def _rank(generation: Generation) -> tuple[int, bool, int]:
    return generation.request.priority, not generation.was_preempted, generation.serial
