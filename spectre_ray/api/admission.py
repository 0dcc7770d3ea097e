"""Who gets a place in a model's queue. A gateway and a replica each keep this count."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from spectre_ray.api.job import Job
from spectre_ray.engine.request import Tenant


class Occupancy:
    """A model's jobs in a queue. Further choices, which can wait, get three quarters at most."""

    def __init__(self) -> None:
        self._jobs, self._further = _Places(), _Places()

    def has_room(self, job: Job, capacity: int) -> bool:
        if _is_further(job) and not self._further.has_room(job.tenant, capacity - capacity // 4):
            return False
        return self._jobs.has_room(job.tenant, capacity)

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        counts = (self._jobs, self._further) if _is_further(job) else (self._jobs,)
        for places in counts:
            places.add(job.tenant, 1)
        try:
            yield
        finally:
            for places in counts:
                places.add(job.tenant, -1)


class _Places:
    """One tenant may fill them all. Another then still gets its share, beyond the capacity.

    Nobody is pushed out, as a stream has had its 200 by then. The excess drains instead, since
    whoever is over their share is refused until it has.
    """

    def __init__(self) -> None:
        self._held = Counter[Tenant]()
        self._total = 0

    def has_room(self, tenant: Tenant, capacity: int) -> bool:
        if self._total < capacity:
            return True
        weights = sum(each.weight for each in self._held.keys() | {tenant})
        share = capacity * tenant.weight / weights
        # Nobody takes more of the excess than they leave, so that some is there for the next.
        return self._held[tenant] < min(share, 2 * capacity - self._total)

    def add(self, tenant: Tenant, count: int) -> None:
        self._total += count
        self._held[tenant] += count
        if not self._held[tenant]:
            del self._held[tenant]


def _is_further(job: Job) -> bool:
    return job.is_admitted and not job.resume
