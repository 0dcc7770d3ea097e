"""What is wrong with a fleet, judged by the moments at which a soak let it rest."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from spectre_ray.tools.soak.fleet import Holding
from spectre_ray.tools.soak.users import Outcome

_LEAK_SHARE, _LEAK_BYTES, _LEAK_DESCRIPTORS = 0.05, 16 << 20, 8


class Rest(NamedTuple):
    outcomes: Counter[Outcome]  # of every request so far
    replicas: set[str]
    holdings: dict[psutil.Process, Holding]

    @property
    def memory_bytes(self) -> int:
        return sum(each.memory_bytes for each in self.holdings.values())


def bad_answers(outcomes: Counter[Outcome]) -> Iterator[str]:
    for bad in (Outcome.WRONG, Outcome.UNCLEAR):
        if outcomes[bad]:
            yield f"{outcomes[bad]} request(s): {bad}"


def unrest(before: Rest, after: Rest) -> Iterator[str]:
    """Between the two, nothing was done to the fleet but to load it."""
    since = after.outcomes - before.outcomes
    if since[Outcome.ERROR]:
        yield f"{since[Outcome.ERROR]} request(s) failed after the faults had ended"
    if not since[Outcome.RIGHT]:
        yield "no request was answered after the faults had ended"
    for replica in sorted(before.replicas - after.replicas):
        yield f"{replica} was lost after the faults had ended"


def leaks(before: Rest, after: Rest) -> Iterator[str]:
    for process in before.holdings.keys() & after.holdings.keys():
        name, early, opened = before.holdings[process]
        _, late, now_open = after.holdings[process]
        if late - early > max(_LEAK_BYTES, _LEAK_SHARE * early):
            yield f"{name} grew from {early >> 20} to {late >> 20} MiB"
        if now_open - opened > _LEAK_DESCRIPTORS:
            yield f"{name} went from {opened} to {now_open} open sockets and files"
