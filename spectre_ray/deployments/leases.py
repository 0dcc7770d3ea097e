"""A replica's side of placement: reports its load, and passes its leases to the engine."""

import asyncio
import logging
import time
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from spectre_ray.deployments.machine import gpu_load
from spectre_ray.deployments.names import PLACEMENT
from spectre_ray.router.meter import Meter
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import (
    LEASE_TTL_S,
    REPORT_PERIOD_S,
    REPORT_TTL_S,
    Load,
    Orders,
    Profile,
    Report,
)
from spectre_ray.speculation.client import EngineClient
from spectre_ray.speculation.commands import Assign

logger = logging.getLogger(__name__)

_QUIET_REQUESTS = 0.02


class LeaseKeeper:
    """Nothing here is on a request's path: without a router, leases lapse and decoding is plain."""

    def __init__(self, engine: EngineClient, profile: Profile, fleet: str) -> None:
        self._engine = engine
        self._profile = profile
        self._fleet = fleet
        self._router: DeploymentHandle[Any] | None = None
        self._router_is_away = False
        self._orders = Orders(Assign(profile.borrowing.policy), Overrides())
        self._gpus = [] if profile.gpu is None else [profile.gpu]
        self._renewed_at = self._measured_at = now = time.monotonic()
        self._requests, self._lent_share = Meter(now), Meter(now)
        self._measured = 0.0, 0.0
        self._task = asyncio.create_task(self._run())

    @property
    def is_lent(self) -> bool:
        return bool(self._orders.assign.lend)

    async def hand_back(self) -> None:
        self._task.cancel()
        await self._call("leave", self._profile.id)

    async def _run(self) -> None:
        while not self._engine.failure:
            report = Report(
                self._profile, self._load(), self._engine.status, self._orders.overrides
            )
            if orders := await self._call("report", report):
                self._renewed_at = time.monotonic()
                self._follow(orders)
            elif time.monotonic() > self._renewed_at + LEASE_TTL_S:
                self._follow(Orders(Assign(self._orders.assign.policy), self._orders.overrides))
            await asyncio.sleep(REPORT_PERIOD_S)
            if self._is_quiet(report):  # a report costs both ends milliseconds
                await asyncio.sleep(REPORT_PERIOD_S)
        await self._call("leave", self._profile.id)

    def _is_quiet(self, last: Report) -> bool:
        """Whether it has no users, and the router has heard that it holds its orders."""
        assign, status = self._orders.assign, last.status
        return (
            self._engine.request_s == self._measured[0]
            and last.load.requests < _QUIET_REQUESTS
            and last.overrides == self._orders.overrides
            and assign.policy is status.policy
            and assign.lend == tuple(status.lent)
            and assign.borrow == tuple(borrowed.lease for borrowed in status.borrowed)
        )

    def _follow(self, orders: Orders) -> None:
        if orders.assign != self._orders.assign:
            self._engine.send(orders.assign)
        self._orders = orders

    def _load(self) -> Load:
        now, totals = time.monotonic(), (self._engine.request_s, self._engine.status.lent_s)
        elapsed_s = max(now - self._measured_at, 1e-3)
        requests, lent = (
            (new - old) / elapsed_s for new, old in zip(totals, self._measured, strict=True)
        )
        self._measured, self._measured_at = totals, now
        gpu = gpu_load(self._gpus) or ()
        return Load(self._requests.hold(requests, now), self._lent_share.hold(lent, now), *gpu)

    async def _call(self, method: str, argument: object) -> Any:
        """Returns None when the router is away."""
        try:
            if self._router is None:
                find = asyncio.to_thread(serve.get_deployment_handle, PLACEMENT, self._fleet)
                self._router = await find
            call = getattr(self._router, method).remote(argument)
            answer = await asyncio.wait_for(call, REPORT_TTL_S)
        except Exception as error:  # Ray has many ways to say so
            if not self._router_is_away:
                logger.warning(
                    "No placement router answers in application %r: %r", self._fleet, error
                )
            self._router_is_away = True
            return None
        self._router_is_away = False
        return answer
