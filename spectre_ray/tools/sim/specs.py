"""What the simulator is told of a replica, a pair, a model and a cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from spectre_ray.config.schema import ScalingConfig
from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.costs import Costs, Host
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.setup import batch_limits, free_tokens
from spectre_ray.engine.slots import blocks_for
from spectre_ray.router.reports import Profile
from spectre_ray.speculation.settings import Lending


@dataclass(frozen=True)
class ReplicaSpec:
    """A limit that is left out is the fleet config's default, or for memory, ample."""

    costs: Costs
    window: int | None = None
    kv_tokens: int | None = None
    max_running_requests: int | None = None
    max_batch_tokens: int | None = None

    def limits(self, longest: int, requests: int) -> Limits:
        window = longest + 2 * MAX_GAMMA
        blocks = blocks_for(self.kv_tokens) if self.kv_tokens else requests * blocks_for(window)
        window = min(window, self.window or window, self.kv_tokens or window)
        on_gpu = self.costs.on_gpu
        running, tokens = batch_limits(on_gpu, self.max_running_requests, self.max_batch_tokens)
        return Limits(window, blocks, running, tokens, free_tokens(on_gpu))


@dataclass(frozen=True)
class PairSpec:
    target: ReplicaSpec
    drafter: ReplicaSpec | None = None  # without one, `auto` still copies
    shares_cores: bool = False  # or one GPU: the two take turns
    host: Host = field(default_factory=Host)
    lending: Lending = field(default_factory=Lending)
    drafter_host: Host | None = None  # around a draft step, if that is not `host`


@dataclass(frozen=True)
class ModelSpec:
    replica: ReplicaSpec
    profile: Profile  # as placement sees each of its replicas, but for the id
    acceptance: float  # of its drafts, token by token
    replicas: int | ScalingConfig = 1
    start_s: float = 0.0
    max_queued_requests: int = 64
    lending: Lending = field(default_factory=Lending)

    @property
    def capacity(self) -> int:
        return self.limits.max_running_requests + self.max_queued_requests

    @property
    def gpus(self) -> float:
        """Of each replica."""
        return self.profile.hardware.gpus

    @property
    def name(self) -> str:
        return self.profile.model

    @property
    def costs(self) -> Costs:
        return self.replica.costs

    @property
    def speculates(self) -> bool:
        return self.profile.borrowing.policy is not Policy.OFF

    @cached_property
    def kind(self) -> bytes:
        """All that its pace depends on, so that models that are alike share their rehearsals."""
        borrowing, budget = self.profile.borrowing, self.limits.max_batch_tokens
        return msgspec.msgpack.encode((self.costs.exact, self.costs.on_gpu, budget, borrowing))

    @cached_property
    def limits(self) -> Limits:
        return self.replica.limits(self.profile.window, 1)


class ClusterSpec(NamedTuple):
    """What a fleet has beside its models."""

    gpus: float = math.inf  # a replica that finds none free waits, and is not charged meanwhile
    gpu_prices: Mapping[str, float] = {}
    placement: str = "default"
