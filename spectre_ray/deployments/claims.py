"""Settles which application holds a model's name, since requests and allow-lists go by name.

A fleet's own models always do. Among the applications that join it, the first to claim a name
keeps it for as long as it has that model. Claims are in Ray's store, so they outlast any replica.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from ray import serve
from ray.experimental import internal_kv
from ray.serve.handle import DeploymentHandle

from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.names import deployment_name, is_own, model_of
from spectre_ray.deployments.serve_state import ApplicationState, read_applications

logger = logging.getLogger(__name__)

_NAMESPACE = b"spectre-ray-names"
_CLAIM_PERIOD_S = 15.0


class Member:
    """The ingress of an application that joins a fleet. Serve needs one, but it gets no requests.

    It fails, and so does its application, if another has one of its models' names.
    """

    async def __init__(  # type: ignore[misc]
        self, fleet: str, names: list[str], *models: DeploymentHandle[Any]
    ) -> None:
        """`models` are bound only so that Serve deploys them."""
        self._claim = partial(claim, fleet, serve.get_replica_context().app_name, names)
        await asyncio.to_thread(self._claim)
        self._claiming = asyncio.create_task(self._until_refused())

    async def check_health(self) -> None:
        if self._claiming.done():
            raise self._claiming.result()

    async def _until_refused(self) -> ConfigError:
        """The fleet's own application can take a name at any time."""
        while True:
            await asyncio.sleep(_CLAIM_PERIOD_S)
            try:
                await asyncio.to_thread(self._claim)
            except ConfigError as refusal:
                return refusal
            except Exception as error:  # Serve's controller may be restarting
                logger.warning("Cannot check the models' names: %s", error)


def name_taken(model: str, application: str, holder: str) -> ConfigError:
    return ConfigError(
        f"application {application!r} has a model named {model!r}, and so has {holder!r} in the "
        "same fleet; give it another name, or give the first more replicas"
    )


def claimants(applications: Mapping[str, ApplicationState], fleet: str) -> dict[str, list[str]]:
    """For each of the fleet's models, the applications that deploy one of that name."""
    found = defaultdict(list)
    for name in sorted(applications):
        if applications[name].status != "DELETING":
            for deployment in applications[name].deployments:
                if (model := model_of(deployment, name, fleet)) is not None:
                    found[model].append(name)
    return dict(found)


def holder_among(rivals: Collection[str], fleet: str, model: str) -> str | None:
    """None while several have yet to claim it."""
    if own := [rival for rival in rivals if is_own(rival, fleet, model)]:
        return own[-1]
    holder = next(iter(rivals)) if len(rivals) == 1 else _last_claim(fleet, model)
    return holder if holder in rivals else None


def claim(fleet: str, application: str, models: Iterable[str]) -> None:
    """For an application that joins. It raises if another holds one of the names."""
    # Read first: whoever made a claim was deployed by then, and so is in the status below.
    claims = {model: _last_claim(fleet, model) for model in models}
    applications = read_applications()
    deployed = claimants(applications, fleet)
    for model, last in claims.items():
        rivals = deployed.get(model, [])
        if any(is_own(rival, fleet, model) for rival in rivals):
            raise name_taken(model, application, fleet)
        if last not in applications or not (last in rivals or applications[last].is_being_built):
            key, is_stale = deployment_name(model, fleet), last is not None
            internal_kv._internal_kv_put(key, application, is_stale, namespace=_NAMESPACE)
        if (holder := _last_claim(fleet, model)) and holder != application:
            raise name_taken(model, application, holder)


def _last_claim(fleet: str, model: str) -> str | None:
    claimed = internal_kv._internal_kv_get(deployment_name(model, fleet), namespace=_NAMESPACE)
    return None if claimed is None else str(claimed, "utf-8")
