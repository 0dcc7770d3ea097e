"""Plugs `router.scaling` into Serve's autoscaler.

The policy runs inside the controller's loop, where it may not wait on a deployment. So lending's
demands reach it from the placement router through Ray's store.
"""

import time
from functools import lru_cache
from typing import Any

from msgspec import DecodeError, Struct, json
from ray.experimental import internal_kv
from ray.serve.config import AutoscalingContext

from spectre_ray.router.scaling import Demand, wanted_replicas

_NAMESPACE = b"spectre-ray"
_TTL_S = 60.0  # long enough for a router to restart without any drafter going to sleep


class _Demands(Struct):
    at: float  # both ends run on the head node, and so share a clock
    demands: dict[str, Demand]


class LendingAwarePolicy:
    def __init__(self, model: str, fleet: str | None, policy: str = "lending") -> None:
        self._model, self._fleet, self._policy = model, fleet, policy

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        demand = _demand_for(self._fleet or context.app_name or "", self._model)
        assert context.config is not None
        target_requests = context.config.get_target_ongoing_requests()
        requests, count = context.total_num_requests, context.target_num_replicas
        return wanted_replicas(requests, count, target_requests, demand, self._policy), {}


def publish_demands(fleet: str, demands: dict[str, Demand]) -> None:
    content = json.encode(_Demands(time.time(), demands))
    internal_kv._internal_kv_put(fleet, content, overwrite=True, namespace=_NAMESPACE)


def _demand_for(fleet: str, model: str) -> Demand:
    """With no router, it is nothing: the model then scales by its own requests."""
    return _read(fleet, int(time.time())).get(model, Demand())


@lru_cache(maxsize=16)
def _read(fleet: str, second: int) -> dict[str, Demand]:
    try:
        content = internal_kv._internal_kv_get(fleet, namespace=_NAMESPACE)
        published = json.decode(content or b"", type=_Demands)
    except DecodeError:
        return {}
    return published.demands if second < published.at + _TTL_S else {}
