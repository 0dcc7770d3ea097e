"""A model as the simulator knows it: its costs, its limits and its place in a fleet."""

from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from spectre_ray.config.schema import ScalingConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Costs
from spectre_ray.engine.engine import Limits
from spectre_ray.router.reports import Profile
from spectre_ray.speculation.settings import Lending
from spectre_ray.tools.sim.rehearsal import Replica


@dataclass(frozen=True)
class Model:
    replica: Replica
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
