"""The fleet's HTTP ingress: the `api` routes over Serve handles."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from spectre_ray.api.app import create_app
from spectre_ray.api.backend import Action
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job
from spectre_ray.controller.controller import Policy
from spectre_ray.deployments.config import FleetConfig
from spectre_ray.deployments.directory import Directory
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.relay import receive
from spectre_ray.engine.request import Output

_ROUTER_TIMEOUT_S = 12.0


@serve.ingress()
class Gateway:
    def __init__(
        self, config: FleetConfig, router: DeploymentHandle[Any], *models: DeploymentHandle[Any]
    ) -> None:
        """`models` are bound only so that Serve deploys them."""
        log_to_stderr()
        self._config = config
        self._router = router
        names = [model.name for model in config.models]
        self._directory = Directory(serve.get_replica_context().app_name, names)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self, self._config.resume_timeout_s)

    async def models(self, unless_known: str | None = None) -> Mapping[str, bool]:
        return await self._directory.readiness(unless_known)

    def attempt(self, model: str, job: Job) -> AsyncGenerator[Output, None]:
        stream: Any = self._directory.handle(model).remote(job)
        return receive(stream)

    async def status(self) -> dict[str, Any]:
        return await self._ask_router("status")

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any]:
        return await self._ask_router("change", action, subject, policy)

    async def _ask_router(self, method: str, *arguments: object) -> dict[str, Any]:
        try:
            call = getattr(self._router, method).remote(*arguments)
            answer: dict[str, Any] | ApiError = await asyncio.wait_for(call, _ROUTER_TIMEOUT_S)
        except (TimeoutError, RayError, RayServeException) as error:
            raise ApiError(
                503, "the placement router is restarting; requests are unaffected"
            ) from error
        if isinstance(answer, ApiError):
            raise answer
        return answer


class Member:
    """The ingress of an application that joins a fleet. Serve needs one; it has nothing to do."""

    def __init__(self, *models: DeploymentHandle[Any]) -> None:
        pass
