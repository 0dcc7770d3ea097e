"""The fleet's HTTP ingress: the `api` routes over Serve handles."""

import asyncio
import gc
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from spectre_ray.api.access import Caller
from spectre_ray.api.admission import Occupancy
from spectre_ray.api.app import create_app
from spectre_ray.api.backend import Action, Listing, Question, ReplicaLostError
from spectre_ray.api.errors import ApiError, queue_full
from spectre_ray.api.job import Job
from spectre_ray.api.relay import Failure, Receiver, Ticket
from spectre_ray.config.keys import keys_in_variables, refuse_exposure
from spectre_ray.config.schema import GatewayConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.deployments.directory import Directory
from spectre_ray.deployments.followers import Place
from spectre_ray.deployments.key_watch import KeyWatch
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.metrics import Refusals
from spectre_ray.deployments.names import GATEWAY, replica_id
from spectre_ray.deployments.request_recorder import RequestRecorder
from spectre_ray.engine.request import Output
from spectre_ray.router import outside

logger = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 12.0
_NO_ROUTER = "the placement router is restarting; requests are unaffected"


@serve.ingress()
class Gateway:
    """It holds its own requests, and nothing that another gateway lacks."""

    async def __init__(  # type: ignore[misc]
        self,
        config: GatewayConfig,
        own_models: list[str],
        router: DeploymentHandle[Any],
        *models: DeploymentHandle[Any],
    ) -> None:
        """`models` are bound only so that Serve deploys them."""
        log_to_stderr()
        context, here = serve.get_replica_context(), Place.here()
        self._config, self._router = config, router
        self._directory = Directory(context.app_name, own_models)
        self._receiver = Receiver(here.node, here.host, config.channel_ports)
        self._refusals = Refusals(replica_id(GATEWAY, context.replica_id.unique_id))
        self._occupancy = defaultdict[str, Occupancy](Occupancy)
        self._accounts = RequestRecorder(context.replica_id.unique_id)
        self._keys = keys_in_variables(config)
        if config.keys_file:
            watch = KeyWatch(self._keys, config.keys_file, context.app_name)
            self._watching = asyncio.create_task(watch.run())

    def __serve_build_asgi_app__(self) -> FastAPI:
        config = self._config
        refuse_exposure_on_cluster(config)  # again, as the fleet may be built before Serve starts
        app = create_app(
            self, config.resume_timeout_s, self._keys, config.cors_origins, self._accounts.enter
        )
        gc.freeze()  # or a full collection would walk Ray's modules in the middle of a burst
        return app

    async def models(self, unless_known: str | None = None) -> Mapping[str, Listing]:
        await self._directory.refresh(unless_known)
        return self._directory.listings

    def attempt(self, model: str, job: Job) -> AsyncGenerator[Output, None]:
        return self._receiver.receive(partial(self._call, model, job), job.stream)

    async def _call(self, model: str, job: Job, ticket: Ticket) -> Failure | None:
        """Refuses at once if its own jobs fill every replica. The replicas refuse the rest."""
        if model not in self._occupancy:
            self._refusals.count(model, False)
        occupancy, directory = self._occupancy[model], self._directory
        if not occupancy.has_room(job, directory.capacity(model)):
            await directory.refresh()
            if not occupancy.has_room(job, directory.capacity(model)):
                self._refusals.count(model, not job.is_admitted)  # or else it is tried again
                return queue_full(model)
        with occupancy.holding(job):
            return await _generate(directory.handle(model), job, ticket)

    async def query(self, model: str, question: Question, *arguments: object) -> dict[str, Any]:
        if question == "describe" and not self._directory.is_awake(model):
            # It is not woken merely to be listed.
            return {"emulated": True} if self._directory.is_emulated(model) else {}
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
        await self._directory.refresh()
        return {**status, "models": self._directory.census()}

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any]:
        return await _answer(self._router.change.remote(action, subject, policy), _NO_ROUTER)

    async def borrow(self, caller: Caller, body: Any) -> dict[str, Any]:
        try:
            sent = outside.read_report(body)
        except ValueError as error:
            way_out = "install the plugin of this fleet's version"
            raise ApiError(400, f"cannot read the report: {error}; {way_out}") from None
        return await _answer(self._router.report_outside.remote(caller, sent), _NO_ROUTER)

    async def __del__(self) -> None:
        if hasattr(self, "_receiver"):  # Serve calls this after a failed start too
            self._receiver.close()


def refuse_exposure_on_cluster(config: GatewayConfig) -> None:
    """By the host of the Serve that is running, which keeps it whatever a later file says."""
    client = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    if client:
        refuse_exposure(config, client.http_config.host)


async def _generate(replica: DeploymentHandle[Any], job: Job, ticket: Ticket) -> Failure | None:
    call: Any = replica.generate.remote(job, ticket)
    try:
        failure: Failure | None = await call
    except RayTaskError as error:
        logger.error("A replica failed on a request: %s", error)
        return ApiError(500, "the replica failed; the gateway's log has the cause")
    except (RayError, RayServeException) as error:
        return ReplicaLostError(type(error).__name__)
    except asyncio.CancelledError:
        call.cancel()
        raise
    return failure


async def _answer(call: Any, otherwise: str) -> dict[str, Any]:
    try:
        answer: dict[str, Any] | ApiError = await asyncio.wait_for(call, _CALL_TIMEOUT_S)
    except (TimeoutError, RayError, RayServeException) as error:
        raise ApiError(503, otherwise) from error
    if isinstance(answer, ApiError):
        raise answer
    return answer
