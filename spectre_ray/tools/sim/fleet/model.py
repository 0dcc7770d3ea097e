"""What the fleet's simulator is told of a model."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from spectre_ray.config.schema import ScalingConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.router.reports import Profile
from spectre_ray.speculation.settings import Lending
from spectre_ray.tools.sim.rehearsal import ReplicaSpec

START_S = 60.0  # of a replica, unless a file says


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ReplicaSpec):
    profile: Profile  # as placement sees each of its replicas, but for the id
    acceptance: float  # of its drafts, token by token
    replicas: int | ScalingConfig
    start_s: float
    max_queued_requests: int
    lending: Lending
    own_drafter: "ModelSpec | None" = None  # of which each replica has one to itself

    @property
    def name(self) -> str:
        return self.profile.model

    @property
    def gpus(self) -> float:
        """Of each replica."""
        return self.profile.hardware.gpus

    @property
    def speculates(self) -> bool:
        return self.profile.borrowing.policy is not Policy.OFF

    @cached_property
    def kind(self) -> bytes:
        """All that its pace depends on, so that models that are alike share their rehearsals."""
        borrowing, budget = self.profile.borrowing, self.limits.max_batch_tokens
        return msgspec.msgpack.encode((self.costs.exact, self.costs.on_gpu, budget, borrowing))
