"""What the tools read of a fleet's /fleet/status."""

from msgspec import Struct

from spectre_ray.speculation.ledger import Totals


class _Load(Struct, frozen=True):
    idle_s: float | None = None


class ReplicaStatus(Struct, frozen=True):
    id: str
    model: str
    pid: int | None  # of its engine, unless that is outside the fleet
    device: str
    running: int
    waiting: int
    kv_blocks_used: int
    draft_sessions: int
    policy: str
    gamma: int
    verification: str
    totals: Totals
    load: _Load


class _Model(Struct, frozen=True):
    name: str
    running: int
    starting: int
    stopping: int
    gpus: float  # of each replica


class _Pairing(Struct, frozen=True):
    target: str  # a replica's id
    drafter: str


class _Overrides(Struct, frozen=True):
    paused: bool
    paused_models: list[str]
    policies: dict[str, str]


class DecisionStatus(Struct, frozen=True):
    number: int
    age_s: float
    kind: str
    subject: str
    reason: str


class FleetStatus(Struct, frozen=True):
    replicas: list[ReplicaStatus]
    models: list[_Model]
    pairings: list[_Pairing]
    overrides: _Overrides
    decisions: list[DecisionStatus]  # the latest few, newest first
