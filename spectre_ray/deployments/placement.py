"""The placement router's deployment: a `Registry` with a clock."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from msgspec import to_builtins
from ray import serve
from ray._private.services import get_webui_url_from_internal_kv

from spectre_ray.api.access import Caller
from spectre_ray.api.backend import Action
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.config.schema import GatewayConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.deployments.autoscaling import publish_demands
from spectre_ray.deployments.directory import Directory
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.metrics import FleetMetrics
from spectre_ray.deployments.pairing_actors import PairingActors
from spectre_ray.router.outside import OutsideOrders, OutsideReport, as_report
from spectre_ray.router.registry import SETTLE_S, Registry
from spectre_ray.router.reports import Grant, Orders, Report
from spectre_ray.router.view import fleet_status, overrides_view, pairings_view

logger = logging.getLogger(__name__)

_WAIT_S = 5.0
_PUBLISH_PERIOD_S = 1.0
_CATALOG_PERIOD_S = 3.0


class PlacementRouter:
    async def __init__(self, own_models: list[str], config: GatewayConfig) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._registry = Registry(own_models, config.placement, config.gpu_prices)
        self._fleet = serve.get_replica_context().app_name
        self._directory = Directory(self._fleet, own_models, _CATALOG_PERIOD_S)
        self._actors = PairingActors() if config.pairing_actors else None
        self._metrics, self._dashboard_port = FleetMetrics(), _dashboard_port()
        self._started_at = time.monotonic()
        self._task = asyncio.create_task(self._keep_publishing())

    async def report(self, report: Report) -> Orders | None:
        return self._registry.report(report, time.monotonic())

    async def report_outside(
        self, caller: Caller, sent: OutsideReport
    ) -> dict[str, Any] | ApiError:
        listings, now = self._directory.listings, time.monotonic()
        try:
            drafters = caller.drafters_for(sent.description.name, listings)
            grant = Grant(
                caller.tenant.name, drafters, caller.max_draft_sessions, caller.max_servers
            )
            report = as_report(sent, grant, listings)
            assign = self._registry.report_outside(report, now)
        except ApiError as error:
            return error
        except ValueError as error:
            return ApiError(409, str(error))
        believed = self._registry.reports[report.profile.id]
        self._metrics.record_outside(believed.profile, believed.status, now)
        return dict(to_builtins(OutsideOrders(assign)))

    async def leave(self, replica_id: str) -> None:
        self._registry.leave(replica_id, time.monotonic())

    async def status(self) -> dict[str, Any]:
        await self._until(self._is_informed)
        self._registry.decide_if_due(now := time.monotonic())
        return fleet_status(self._registry, now) | {"dashboard_port": self._dashboard_port}

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any] | ApiError:
        """Returns once the replicas hold the change, so that it outlives this router."""
        registry = self._registry
        if not await self._until(self._is_informed):
            return ApiError(503, "the placement router is still hearing from the replicas")
        known = registry.reports.keys() | registry.overrides.cordoned
        if action in ("cordon", "uncordon") and subject not in known:
            message = f"there is no replica {quote(str(subject))}; `spectre status` lists their ids"
            return ApiError(404, message, "replica")
        try:
            overrides = registry.overrides = registry.overrides.changed(action, subject, policy)
        except ValueError as error:
            return ApiError(409, str(error))
        registry.decide(time.monotonic())

        def is_held(_: float) -> bool:
            held = (report.overrides.revision for report in registry.reports.values())
            return all(revision >= overrides.revision for revision in held)

        if not await self._until(is_held):
            return ApiError(503, "the change is made, but not every replica has confirmed it yet")
        return overrides_view(overrides)

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_PERIOD_S)
            try:
                await self._directory.refresh()
                await self._publish(time.monotonic())
            except Exception:  # Ray's store may be away, and leases do not depend on it
                logger.exception("Cannot publish the pairings and their demands")

    async def _publish(self, now: float) -> None:
        registry = self._registry
        registry.own_models = self._directory.own_models
        registry.announce(self._directory.pools(), now)
        registry.draining = self._directory.draining()
        states = {each["name"]: each["state"] for each in self._directory.census()}
        self._metrics.record(states, registry.savings.prices)
        if not self._is_informed(now):
            return
        if (demands := registry.demands(now)) is not None:
            if demands:
                await asyncio.to_thread(publish_demands, self._fleet, demands)
            steering = registry.steering
            shown = registry.snapshot(now), list(registry.leases), registry.pools, demands, now
            steering.follow(await asyncio.to_thread(steering.own.consult, *shown), now)
        if self._actors:
            pairings, endings = pairings_view(registry), registry.journal.endings()
            await asyncio.to_thread(self._actors.show, pairings, endings, now)

    def _is_informed(self, now: float) -> bool:
        """Whether it has heard from every replica, of which there may be none awake."""
        if self._registry.reports:
            return self._registry.is_settled(now)
        return now >= self._started_at + SETTLE_S

    async def _until(self, holds: Callable[[float], bool]) -> bool:
        deadline = time.monotonic() + _WAIT_S
        while not holds(now := time.monotonic()):
            if now >= deadline:
                return False
            await asyncio.sleep(0.05)
        return True


def _dashboard_port() -> int | None:
    """Its host is left out: that is loopback or a pod's address, and no use to a browser."""
    address: str | None = get_webui_url_from_internal_kv()
    return urlsplit(f"//{address.rpartition('//')[2]}").port if address else None
