"""Which of a model's replicas gets a request."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

_AFFINITY = 1.5  # a cached prefix is worth queueing behind one more request, but not two
_LENT_PENALTY = 2.0  # more than affinity: a free sibling always beats a lent replica


class Candidate(NamedTuple):
    id: str
    requests: int
    lent: bool = False
    failed: bool = False
    capacity: float = math.inf  # the requests that it runs or queues before it refuses one


def rank(candidates: Sequence[Candidate], prefix: bytes) -> list[Candidate]:
    """Best first. A prefix's home is chosen by rendezvous hashing, so no table is kept."""

    def draw(candidate: Candidate) -> bytes:
        return hashlib.blake2b(candidate.id.encode() + prefix, digest_size=8).digest()

    ordered = sorted(candidates, key=lambda candidate: (candidate.lent, draw(candidate)))

    def cost(candidate: Candidate) -> tuple[bool, bool, float]:
        is_home = candidate is ordered[0]
        load = candidate.requests + _LENT_PENALTY * candidate.lent - _AFFINITY * is_home
        return candidate.failed, candidate.requests >= candidate.capacity, load

    return sorted(ordered, key=cost)
