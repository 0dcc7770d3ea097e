"""The fleet's HTTP ingress: the `api` routes over Serve handles."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from spectre_ray.api.app import create_app
from spectre_ray.api.backend import Action, Question, ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job
from spectre_ray.config.keys import read_keys, refuse_exposure
from spectre_ray.config.schema import FleetConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.deployments.directory import Directory
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.relay import receive
from spectre_ray.engine.request import Output

_CALL_TIMEOUT_S = 12.0
_NO_ROUTER = "the placement router is restarting; requests are unaffected"


@serve.ingress()
class Gateway:
    def __init__(
        self,
        config: FleetConfig,
        gpus: dict[str, float],
        router: DeploymentHandle[Any],
        *models: DeploymentHandle[Any],
    ) -> None:
        """`models` are bound only so that Serve deploys them."""
        log_to_stderr()
        self._config = config
        self._gpus = gpus
        self._router = router
        names = [model.name for model in config.models]
        self._directory = Directory(serve.get_replica_context().app_name, names)

    def __serve_build_asgi_app__(self) -> FastAPI:
        config = self._config
        refuse_exposure_on_cluster(config)  # again, as the fleet may be built before Serve starts
        return create_app(self, config.resume_timeout_s, read_keys(config), config.cors_origins)

    async def models(self, unless_known: str | None = None) -> Mapping[str, bool]:
        return await self._directory.readiness(unless_known)

    def attempt(self, model: str, job: Job) -> AsyncGenerator[Output, None]:
        stream: Any = self._directory.handle(model).options(method_name="generate", stream=True)
        return receive(stream.remote(job))

    async def query(self, model: str, question: Question, *arguments: object) -> dict[str, Any]:
        if question == "describe" and not self._directory.is_awake(model):
            # It is not woken merely to be listed.
            is_emulated = any(each.emulate for each in self._config.models if each.name == model)
            return {"emulated": True} if is_emulated else {}
        try:
            replica: Any = self._directory.handle(model)
        except ReplicaLostError as error:
            raise ApiError(503, f"{model} is not ready") from error
        return await _answer(
            replica.query.remote(question, *arguments), f"no replica of {model} answers"
        )

    async def status(self, with_models: bool) -> dict[str, Any]:
        status = await _answer(self._router.status.remote(), _NO_ROUTER)
        if not with_models:  # asking Serve for them costs three times as much as all the rest
            return status
        await self.models()
        gpus = {replica["model"]: replica["gpus"] for replica in status["replicas"]} | self._gpus
        models = [each | {"gpus": gpus.get(each["name"], 0)} for each in self._directory.census()]
        return {**status, "models": models}

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any]:
        return await _answer(self._router.change.remote(action, subject, policy), _NO_ROUTER)


def refuse_exposure_on_cluster(config: FleetConfig) -> None:
    """By the host of the Serve that is running, which keeps it whatever a later file says."""
    client = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    if client:
        refuse_exposure(config, client.http_config.host)


async def _answer(call: Any, otherwise: str) -> dict[str, Any]:
    try:
        answer: dict[str, Any] | ApiError = await asyncio.wait_for(call, _CALL_TIMEOUT_S)
    except (TimeoutError, RayError, RayServeException) as error:
        raise ApiError(503, otherwise) from error
    if isinstance(answer, ApiError):
        raise answer
    return answer
