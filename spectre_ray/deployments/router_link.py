"""Calls a fleet's placement router, which may be away at any time."""

import asyncio
import logging
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from spectre_ray.deployments.names import PLACEMENT
from spectre_ray.router.reports import REPORT_TTL_S

logger = logging.getLogger(__name__)


class RouterLink:
    def __init__(self, fleet: str) -> None:
        self._fleet = fleet
        self._router: DeploymentHandle[Any] | None = None
        self._is_away = False

    async def call(self, method: str, argument: object) -> Any:
        """Returns None when the router is away."""
        try:
            if self._router is None:
                find = asyncio.to_thread(serve.get_deployment_handle, PLACEMENT, self._fleet)
                self._router = await find
            call = getattr(self._router, method).remote(argument)
            answer = await asyncio.wait_for(call, REPORT_TTL_S)
        except Exception as error:  # Ray has many ways to say so
            if not self._is_away:
                logger.warning(
                    "No placement router answers in application %r: %r", self._fleet, error
                )
            self._is_away = True
            return None
        self._is_away = False
        return answer
