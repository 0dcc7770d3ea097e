"""The ingress of an application that joins a fleet. Serve needs one, but it gets no requests."""

import asyncio
import logging
from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from spectre_ray.config.schema import ConfigError
from spectre_ray.deployments.claims import claim

logger = logging.getLogger(__name__)

_CLAIM_PERIOD_S = 15.0


class Member:
    """It fails, and so does its application, if another has one of its models' names."""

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
