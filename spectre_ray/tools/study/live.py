"""Runs a study's variants on a real fleet. Each run gets new replicas, and a new router."""

import asyncio
import copy
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import structs

from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.applying import Cluster
from spectre_ray.deployments.layout import Application
from spectre_ray.deployments.names import GATEWAY_BUILDER, MODEL_BUILDER, model_of, replica_id
from spectre_ray.deployments.rollout import await_running, gateways_of
from spectre_ray.deployments.serve_state import ServeState
from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.client import connect
from spectre_ray.tools.prompts import BUILT_IN
from spectre_ray.tools.sim.fleet.deployment import initial_replicas
from spectre_ray.tools.status import ReplicaStatus
from spectre_ray.tools.study.design import Design
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.traffic.driver import OpenLoopDriver
from spectre_ray.tools.traffic.prompt_maker import PromptMaker
from spectre_ray.tools.traffic.record import RunSettings, TrafficRun
from spectre_ray.tools.traffic.schedule import Arrival

_REQUEST_TIMEOUT_S, _STATUS_TIMEOUT_S, _REPORTING_S = 600.0, 10.0, 120
_QUIET_S = 10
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
    def borrowed(self) -> Iterator[None]:
        """Checks that the fleet is the study's own and idle, and puts it back afterwards."""
        first, details = self._design.variants[0], self._cluster.details()
        running = details.deployed
        config = self._laid_out(first)
        theirs, ours = (
            {each["name"] for each in side} for side in (running, config["applications"])
        )
        if theirs != ours or not gateways_of(running):
            raise ConfigError(
                f"the cluster at --address does not run the study's fleet: it differs in "
                f"{min(theirs ^ ours or ours)!r}. A study restarts every model, so start one "
                f"that serves nobody else, with `spectre serve {self._design.fleet_path}`"
            )
        self._check_idle(details)
        try:
            yield
        finally:
            self._cluster.deploy(config | {"applications": running})
            announce("The fleet is going back to the config that it had.")

    def run(self, variant: Variant, settings: RunSettings, arrivals: list[Arrival]) -> TrafficRun:
        config = self._laid_out(variant)
        applications = [_marked(each, secrets.token_hex(8)) for each in config["applications"]]
        # Never no application at all, which KubeRay would take for a fault and repair.
        without_models = [each for each in applications if each["import_path"] != MODEL_BUILDER]
        self._deploy(config | {"applications": without_models})
        self._deploy(config | {"applications": list(map(_held, applications))})
        initial = {model.name: initial_replicas(model.replicas) for model in variant.fleet.models}
        self._await_reports(Counter(initial))
        self._deploy(config | {"applications": applications})
        return asyncio.run(self._play(settings, arrivals))

    def _laid_out(self, variant: Variant) -> dict[str, Any]:
        surveyed = dict.fromkeys(variant.file.fleets, self.footprints[variant])
        return variant.file.laid_out(self._gpus, surveyed)

    def _deploy(self, config: dict[str, Any]) -> None:
        cluster, names = self._cluster, [each["name"] for each in config["applications"]]
        cluster.deploy(config)
        await_running(
            lambda: cluster.details().applications, names, threading.Event().wait, announce
        )

    def _check_idle(self, details: ServeState) -> None:
        (fleet,), replicas = self._design.variants[0].file.fleets, asyncio.run(self._replicas())
        deployed = {
            replica_id(model, replica.replica_id)
            for name, application in details.applications.items()
            for key, deployment in application.deployments.items()
            if (model := model_of(key, name, fleet))
            for replica in deployment.replicas
        }
        if deployed != {replica.id for replica in replicas}:
            raise ConfigError(
                f"{self._url} and Ray's dashboard list different replicas; give --url and "
                "--address of one fleet, once it has started"
            )
        for replica in replicas:
            if (idle_s := replica.load.idle_s) is not None and idle_s < _QUIET_S:
                raise ConfigError(
                    f"{replica.model} has had a request in the last {_QUIET_S} s, and a study "
                    "restarts every model; use a fleet that serves nobody else"
                )

    def _await_reports(self, wanted: Counter[str]) -> None:
        """A replica is paired only once the router has heard from it."""
        deadline = time.monotonic() + _REPORTING_S
        while time.monotonic() < deadline:
            with suppress(ToolError):
                if wanted <= Counter(replica.model for replica in asyncio.run(self._replicas())):
                    return
            time.sleep(1)
        raise ConfigError(f"{self._url} did not list the new replicas within {_REPORTING_S} s")

    async def _replicas(self) -> list[ReplicaStatus]:
        async with connect(self._url, _STATUS_TIMEOUT_S, self._key) as server:
            return (await server.status()).replicas

    async def _play(self, settings: RunSettings, arrivals: list[Arrival]) -> TrafficRun:
        prompts = PromptMaker(BUILT_IN, settings.traffic.seed)
        settings = structs.replace(
            settings, url=self._url, timeout_s=_REQUEST_TIMEOUT_S, max_in_flight=_MOST_IN_FLIGHT
        )
        async with connect(self._url, _REQUEST_TIMEOUT_S, self._key) as server:
            return await OpenLoopDriver(server, settings, prompts).run(arrivals)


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
            if scaling := deployment.get("autoscaling_config"):
                initial = scaling.get("initial_replicas") or scaling.get("min_replicas", 1)
                scaling |= {"min_replicas": initial, "max_replicas": max(1, initial)}
    return application
