"""Carries lending's demands from the placement router to Serve's controller, through Ray's store.

The autoscaling policy runs inside the controller's loop, where it may not wait on a deployment.
"""

import time
from functools import lru_cache

from msgspec import DecodeError, Struct, json
from ray.experimental import internal_kv

from spectre_ray.router.scaling import Demand

_NAMESPACE = b"spectre-ray"
_TTL_S = 60.0  # long enough for a router to restart without any drafter going to sleep


class _Bulletin(Struct):
    at: float  # both ends run on the head node, and so share a clock
    demands: dict[str, Demand]


def post(fleet: str, demands: dict[str, Demand]) -> None:
    content = json.encode(_Bulletin(time.time(), demands))
    internal_kv._internal_kv_put(fleet, content, overwrite=True, namespace=_NAMESPACE)


def demand_for(fleet: str, model: str) -> Demand:
    """With no router, it is nothing: the model then scales by its own requests."""
    return _read(fleet, int(time.time())).get(model, Demand())


@lru_cache(maxsize=16)
def _read(fleet: str, second: int) -> dict[str, Demand]:
    try:
        content = internal_kv._internal_kv_get(fleet, namespace=_NAMESPACE)
        bulletin = json.decode(content or b"", type=_Bulletin)
    except DecodeError:
        return {}
    return bulletin.demands if second < bulletin.at + _TTL_S else {}
