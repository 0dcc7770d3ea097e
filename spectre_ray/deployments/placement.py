"""The placement router's deployment: a `Registry` with a clock."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from spectre_ray.api.backend import Action
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.controller.controller import Policy
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.router.registry import Registry
from spectre_ray.router.reports import Orders, Report
from spectre_ray.router.view import fleet_status, overrides_view

_WAIT_S = 5.0


class PlacementRouter:
    def __init__(self) -> None:
        log_to_stderr()
        self._registry = Registry()

    async def report(self, report: Report) -> Orders | None:
        return self._registry.report(report, time.monotonic())

    async def leave(self, replica_id: str) -> None:
        self._registry.leave(replica_id, time.monotonic())

    async def status(self) -> dict[str, Any]:
        await self._until(self._registry.is_settled)
        self._registry.decide(time.monotonic())
        return fleet_status(self._registry)

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any] | ApiError:
        """Returns once the replicas hold the change, so that it outlives this router."""
        registry = self._registry
        if not await self._until(registry.is_settled):
            return ApiError(503, "no replica has reported yet")
        known = registry.reports.keys() | registry.overrides.cordoned
        if action in ("cordon", "uncordon") and subject not in known:
            message = f"there is no replica {quote(str(subject))}; GET /fleet/status lists them"
            return ApiError(404, message, "replica")
        try:
            overrides = registry.overrides = registry.overrides.changed(action, subject, policy)
        except ValueError as error:
            return ApiError(409, str(error))
        registry.decide(time.monotonic())

        def is_held(_: float) -> bool:
            held = (report.overrides.revision for report in registry.reports.values())
            return min(held, default=0) >= overrides.revision

        if not await self._until(is_held):
            return ApiError(503, "the change is made, but not every replica has confirmed it yet")
        return overrides_view(overrides)

    async def _until(self, holds: Callable[[float], bool]) -> bool:
        deadline = time.monotonic() + _WAIT_S
        while not holds(now := time.monotonic()):
            if now >= deadline:
                return False
            await asyncio.sleep(0.05)
        return True
