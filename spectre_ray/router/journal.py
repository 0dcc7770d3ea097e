"""The router's latest decisions, in words."""

import logging
from collections import deque
from collections.abc import Collection
from typing import Literal, NamedTuple

from spectre_ray.router.eligibility import cannot_borrow
from spectre_ray.router.snapshot import Pair, Snapshot

logger = logging.getLogger(__name__)

MAX_DECISIONS = 50

Kind = Literal[
    "paired",
    "unpaired",
    "joined",
    "left",
    "wanted",
    "scaled",
    "failed",
    "skipped",
    "waiting",
    "tripped",
]


class Decision(NamedTuple):
    number: int
    at: float
    kind: Kind
    subject: str
    reason: str
    ended: Pair | None


class Journal:
    def __init__(self, most: int | None = MAX_DECISIONS) -> None:
        self.decisions: deque[Decision] = deque(maxlen=most)

    def note(
        self, now: float, kind: Kind, subject: str, reason: str, ended: Pair | None = None
    ) -> None:
        logger.log(logging.WARNING if kind == "failed" else logging.INFO, "%s: %s", subject, reason)
        number = self.decisions[-1].number + 1 if self.decisions else 1
        self.decisions.append(Decision(number, now, kind, subject, reason, ended))

    def endings(self) -> dict[Pair, str]:
        return {each.ended: each.reason for each in self.decisions if each.ended}


def why_ended(
    pair: Pair, snapshot: Snapshot, pairings: Collection[Pair], policy: str | None
) -> str:
    target, drafter = snapshot.profiles.get(pair.target), snapshot.profiles.get(pair.drafter)
    if not (target and drafter):
        return f"the {'drafter' if target else 'target'} has left"
    if reason := cannot_borrow(target, snapshot.overrides):
        return reason
    if reason := snapshot.cannot_lend(drafter.id, is_lent=True):
        return f"the drafter {reason}"
    if policy:
        return f"{policy} no longer chooses it"
    if pair in snapshot.failing:
        return snapshot.failing[pair]
    if taker := next((other.target for other in pairings if other.drafter == drafter.id), None):
        return f"{taker} needs the drafter more"
    if any(other.target == drafter.id for other in pairings):
        return "the drafter has users of its own, and now borrows"
    if any(other.drafter == target.id for other in pairings):
        return "the target now lends"
    if any(other.target == target.id for other in pairings):
        return "another drafter serves the target better, or is enough"
    return "the drafter has no time to share"
