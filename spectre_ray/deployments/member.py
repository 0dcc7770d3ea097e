"""The ingress of an application that joins a fleet. Serve needs one, but it gets no requests."""

import asyncio
from typing import Any

from ray.serve.handle import DeploymentHandle

from spectre_ray.deployments.router_link import RouterLink
from spectre_ray.router.scaling import Pool

_ANNOUNCE_PERIOD_S = 3.0


class Member:
    async def __init__(self, fleet: str, pools: list[Pool], *models: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        """`models` are bound only so that Serve deploys them."""
        self._task = asyncio.create_task(self._announce(RouterLink(fleet), pools))

    async def _announce(self, router: RouterLink, pools: list[Pool]) -> None:
        """A model that is asleep has no replica to speak for it."""
        while pools:
            await router.call("announce", pools)
            await asyncio.sleep(_ANNOUNCE_PERIOD_S)
