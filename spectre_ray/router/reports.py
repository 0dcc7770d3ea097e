"""What replicas tell the placement router, and what it answers."""

from dataclasses import dataclass

from msgspec import Struct

from spectre_ray.channel.messages import PROTOCOL_VERSION
from spectre_ray.engine.slots import MAX_REQUESTS
from spectre_ray.router.overrides import Overrides
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.status import Status

REPORT_PERIOD_S = 0.5
REPORT_TTL_S = 3.0
LEASE_TTL_S = 20.0
"""Long enough for a router to restart without any pairing noticing."""

SUSTAINED_S = 10.0
MAX_TARGETS = 4
USUAL_SPREAD = 1.4
_MOST_PADDING = 1.01  # of an embedding table, between two models of one vocabulary


def usual_requests(on_gpu: bool) -> float:
    """About where a pass stops being bound by memory, so that each further request slows all."""
    return 32.0 if on_gpu else 4.0


@dataclass(frozen=True, kw_only=True)
class LatencyTarget:
    """That `share` of a model's requests should meet both times."""

    first_token_s: float = 2.0
    per_token_s: float
    share: float = 0.9

    @property
    def miss(self) -> float:
        """The share of requests that may miss either time."""
        return (1 - self.share) / 2


class Hardware(Struct, frozen=True):
    """What one replica takes, or would if it were not emulated."""

    gpus: float = 0.0
    kind: str | None = None  # of its GPUs, if its config names one
    cpus: float = 0.0  # that it reserves


class Grant(Struct, frozen=True):
    """What an API key allows a target that is outside the fleet."""

    key: str  # its name
    drafters: frozenset[str] | None  # the models that it may use, if not all
    max_sessions: int  # of each target
    max_targets: int


class Profile(Struct, frozen=True):
    """What a replica is. Only its settings change in its life."""

    id: str
    model: str
    node: str
    pid: int
    vocabulary: str
    weight_bytes: int
    window: int
    borrowing: Borrowing = Borrowing()
    drafters: frozenset[str] | None = None  # allow-lists of models; none allows by size
    targets: frozenset[str] | None = None
    max_own_requests: float | None = None
    max_targets: int = MAX_TARGETS
    core_share: float = 0.0  # its threads, over its node's cores
    protocol: int = PROTOCOL_VERSION
    gpu: str | None = None  # rank 0's, on its node
    gpu_share: float = 1.0
    followers: tuple[tuple[str, int], ...] = ()  # the node and pid of each further rank
    joined_from: str | None = None  # its application, unless that is the fleet's own
    is_emulated: bool = False
    vocab_size: int | None = None  # of an emulated shape, whose tokenizer is another model's
    parameters: int = 0  # if it has real weights
    spells_bytes: bool = False  # so that it can pair through text
    hardware: Hardware = Hardware()
    latency_target: LatencyTarget | None = None
    outside: Grant | None = None

    @property
    def max_sessions(self) -> int:
        return self.outside.max_sessions if self.outside else MAX_REQUESTS

    @property
    def permitted_drafters(self) -> frozenset[str] | None:
        return self.outside.drafters if self.outside else None

    @property
    def usual_requests(self) -> float:
        return usual_requests(on_gpu=bool(self.hardware.gpus))

    def shares_vocabulary_with(self, other: "Profile") -> bool:
        least, most = sorted((self.vocab_size or 0, other.vocab_size or 0))
        return self.vocabulary == other.vocabulary and not 0 < least < most / _MOST_PADDING

    def takes_turns_with(self, other: "Profile") -> bool:
        """Whether the two compute on the same cores, or the same GPU."""
        if self.is_emulated or other.is_emulated:
            return False
        if self.node != other.node or self.gpu != other.gpu:
            return False
        return self.gpu is not None or self.core_share + other.core_share > 1.001


class Load(Struct, frozen=True):
    """Averaged over the last second or so."""

    requests: float = 0.0  # its own, running or waiting
    lent_share: float = 0.0  # of its time
    gpu_utilization: float | None = None
    gpu_memory: float | None = None
    sustained_requests: float = 0.0  # averaged over `SUSTAINED_S` instead
    busy_share: float = 0.0  # of its time, for anyone
    is_compute_bound: bool = False  # so that drafts could not help it
    batch_capacity: float = 128.0  # requests like its present ones that it has room for
    own_strain: float = 0.0  # its own users' time per token, over what lending may make it
    idle_s: float | None = None  # since it last had a request of its own, if it ever had
    # What sizing needs, over `SUSTAINED_S`.
    work_share: float = 0.0  # of its time, that grows with its requests: see `Effort`
    lone_token_s: float | None = None  # a request's time per token, but for that work
    speed_up: float = 1.0  # of that time, by drafts
    prefill_share: float = 0.0  # a part of `work_share`
    prompts_per_s: float = 0.0
    spread: float = USUAL_SPREAD  # the slower answers' time per token, over the mean


class Report(Struct, frozen=True):
    profile: Profile
    load: Load
    status: Status
    overrides: Overrides


class Orders(Struct, frozen=True):
    assign: Assign
    overrides: Overrides
