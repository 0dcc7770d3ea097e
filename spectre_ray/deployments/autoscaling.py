"""Plugs `router.scaling` into Serve's autoscaler."""

from typing import Any

from ray.serve.config import AutoscalingContext

from spectre_ray.deployments import bulletin
from spectre_ray.router.scaling import wanted_replicas


class LendingAwarePolicy:
    def __init__(self, model: str, fleet: str | None, policy: str = "lending") -> None:
        self._model, self._fleet, self._policy = model, fleet, policy

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        demand = bulletin.demand_for(self._fleet or context.app_name or "", self._model)
        assert context.config is not None
        target_requests = context.config.get_target_ongoing_requests()
        requests, count = context.total_num_requests, context.target_num_replicas
        return wanted_replicas(requests, count, target_requests, demand, self._policy), {}
