"""Reads the replicas, pairings and decisions in a body of /fleet/status."""

from collections import Counter

import msgspec
from msgspec import Struct

from spectre_ray.tools.bench.traffic.result import Decision, Pairings, Replicas, Snapshot


class _Model(Replicas, frozen=True, kw_only=True):
    name: str


class _Replica(Struct):
    id: str
    model: str
    device: str = "cpu"
    ranks: list[msgspec.Raw] = []


class _Pairing(Struct):
    target: str
    drafter: str


class _Status(Struct):
    replicas: list[_Replica]
    pairings: list[_Pairing] = []
    models: list[_Model] | None = None


class _Decision(Struct):
    number: int
    age_s: float
    kind: str
    subject: str
    reason: str


class _Journal(Struct):
    decisions: list[_Decision]  # the latest few, newest first


class DecisionLog:
    """Gathers the decisions that the router makes after the first reading."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self._seen: int | None = None

    def read(self, body: bytes, at_s: float) -> None:
        try:
            latest = msgspec.json.decode(body, type=_Journal).decisions
        except (ValueError, msgspec.DecodeError):
            return
        seen, self._seen = self._seen, latest[0].number if latest else 0
        if seen is None:
            return
        seen *= seen <= self._seen  # a router that restarts counts from one again
        for each in reversed(latest):
            made_s = max(0.0, at_s - each.age_s)
            if (missed := each.number - seen - 1) > 0:
                reason = "more were made between two polls than the router keeps"
                self.decisions.append(Decision(made_s, "missed", f"{missed} decision(s)", reason))
            if each.number > seen:
                self.decisions.append(Decision(made_s, each.kind, each.subject, each.reason))
                seen = each.number


def snapshot_of(body: bytes, at_s: float) -> Snapshot:
    """A body that is not a fleet's status is a gap."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (ValueError, msgspec.DecodeError):
        return Snapshot(at_s, None)
    if status.models is not None:
        models = {
            m.name: Replicas(
                running=m.running, starting=m.starting, stopping=m.stopping, gpus=m.gpus
            )
            for m in status.models
        }
    else:
        gpus = {r.model: (len(r.ranks) or 1) * (r.device == "cuda") for r in status.replicas}
        counts = Counter(replica.model for replica in status.replicas)
        models = {name: Replicas(running=n, gpus=gpus[name]) for name, n in counts.items()}
    model_of = {replica.id: replica.model for replica in status.replicas}
    pairs = Counter(
        (model_of[pair.target], model_of[pair.drafter])
        for pair in status.pairings
        if pair.target in model_of and pair.drafter in model_of
    )
    pairings = [Pairings(*pair, n) for pair, n in sorted(pairs.items())]
    return Snapshot(at_s, models, pairings, any(r.device == "emulated" for r in status.replicas))
