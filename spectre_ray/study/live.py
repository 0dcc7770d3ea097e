"""Runs a study's variants on a real fleet. Each run gets new replicas, and a new router."""

import asyncio
import copy
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import structs

from spectre_ray.bench.client import Server, open_http
from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.fleet import read_status
from spectre_ray.bench.prompts import BUILT_IN
from spectre_ray.bench.traffic.driver import Driver
from spectre_ray.bench.traffic.result import Run
from spectre_ray.bench.traffic.texts import Texts
from spectre_ray.config.schema import ConfigError, ModelConfig
from spectre_ray.config.sizing import survey
from spectre_ray.deployments.applying import Cluster
from spectre_ray.deployments.layout import Application
from spectre_ray.deployments.names import GATEWAY_BUILDER, MODEL_BUILDER
from spectre_ray.deployments.rollout import await_running, gateways_of
from spectre_ray.study.design import Design
from spectre_ray.study.variants import Variant

_REQUEST_TIMEOUT_S, _STATUS_TIMEOUT_S, _REPORTING_S = 600.0, 10.0, 120
_MOST_IN_FLIGHT = 4096
_RUN_VARIABLE = "SPECTRE_STUDY_RUN"  # Serve restarts an application whose environment changes


class LiveFleet:
    def __init__(self, design: Design, cluster: Cluster, url: str, key: str | None) -> None:
        if design.study.gpus:
            raise ConfigError("gpus limits a simulated cluster; for --live, leave it out")
        self._design, self._cluster, self._url, self._key = design, cluster, url, key
        self._gpus = cluster.gpus()
        self.footprints = {each: survey(each.fleet, self._gpus) for each in design.variants}

    @contextmanager
    def borrowed(self, announce: Callable[[str], None]) -> Iterator[None]:
        """Checks that the fleet is the study's own and idle, and puts it back afterwards."""
        first, running = self._design.variants[0], self._cluster.details().deployed
        config = self._laid_out(first)
        theirs, ours = (
            {each["name"] for each in side} for side in (running, config["applications"])
        )
        if theirs != ours or not gateways_of(running):
            raise ConfigError(
                f"the cluster at --address does not run the study's fleet: it differs in "
                f"{min(theirs ^ ours or ours)!r}. A study restarts every model, so start one "
                f"that serves nobody else, with `spectre serve {self._design.files[1]}`"
            )
        asyncio.run(self._check_idle())
        try:
            yield
        finally:
            announce("Putting the fleet back as it was")
            self._cluster.deploy(config | {"applications": running})

    def run(self, variant: Variant, seed: int, announce: Callable[[str], None]) -> Run:
        config = self._laid_out(variant)
        applications = [_marked(each, secrets.token_hex(8)) for each in config["applications"]]
        # Never no application at all, which KubeRay would take for a fault and repair.
        without_models = [each for each in applications if each["import_path"] != MODEL_BUILDER]
        self._deploy(config | {"applications": without_models}, announce)
        self._deploy(config | {"applications": list(map(_held, applications))}, announce)
        asyncio.run(self._await_reports({m.name: _initial(m) for m in variant.fleet.models}))
        self._deploy(config | {"applications": applications}, announce)
        return asyncio.run(self._play(variant, seed, announce))

    def _laid_out(self, variant: Variant) -> dict[str, Any]:
        surveyed = dict.fromkeys(variant.file.fleets, self.footprints[variant])
        return variant.file.laid_out(self._gpus, surveyed)

    def _deploy(self, config: dict[str, Any], announce: Callable[[str], None]) -> None:
        cluster, names = self._cluster, [each["name"] for each in config["applications"]]
        cluster.deploy(config)
        await_running(
            lambda: cluster.details().applications, names, threading.Event().wait, announce
        )

    async def _check_idle(self) -> None:
        async with open_http() as http:
            status = await read_status(Server(http, self._url, _STATUS_TIMEOUT_S, self._key))
        if busy := [replica.model for replica in status.replicas if replica.running]:
            raise ConfigError(
                f"{busy[0]} is answering requests, and a study restarts every model; "
                "use a fleet that serves nobody else"
            )

    async def _await_reports(self, counts: Mapping[str, int]) -> None:
        """A replica is paired only once the router has heard from it."""
        wanted = sorted(model for model, count in counts.items() for _ in range(count))
        async with open_http() as http:
            server = Server(http, self._url, _STATUS_TIMEOUT_S, self._key)
            for _ in range(_REPORTING_S):
                with suppress(BenchError):
                    if sorted(r.model for r in (await read_status(server)).replicas) == wanted:
                        return
                await asyncio.sleep(1)
        raise ConfigError(
            f"{self._url} did not list the new replicas within {_REPORTING_S} s; "
            "are --url and --address those of one fleet?"
        )

    async def _play(self, variant: Variant, seed: int, announce: Callable[[str], None]) -> Run:
        settings, arrivals = self._design.trial(variant, seed)
        settings = structs.replace(
            settings, url=self._url, timeout_s=_REQUEST_TIMEOUT_S, max_in_flight=_MOST_IN_FLIGHT
        )
        async with open_http() as http:
            server = Server(http, self._url, _REQUEST_TIMEOUT_S, self._key)
            return await Driver(server, settings, Texts(BUILT_IN, seed), announce).run(arrivals)


def _marked(application: Application, mark: str) -> Application:
    """So that the router forgets what it learnt in the last run."""
    if application["import_path"] != GATEWAY_BUILDER:
        return application
    environment = application.get("runtime_env", {})
    variables = environment.get("env_vars", {}) | {_RUN_VARIABLE: mark}
    return application | {"runtime_env": environment | {"env_vars": variables}}


def _held(application: Application) -> Application:
    """So that an idle model keeps its initial replicas while slower ones start."""
    application = copy.deepcopy(application)
    if application["import_path"] == MODEL_BUILDER:
        for deployment in application["deployments"]:
            if (scaling := deployment.get("autoscaling_config")) and scaling.get(
                "initial_replicas"
            ):
                scaling["min_replicas"] = scaling["initial_replicas"]
    return application


def _initial(model: ModelConfig) -> int:
    if isinstance(replicas := model.replicas, int):
        return replicas
    return replicas.min if replicas.initial is None else replicas.initial
