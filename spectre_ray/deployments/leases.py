"""A replica's side of placement: reports its load, and passes its leases to the engine."""

import asyncio
import logging
import time

from msgspec.structs import replace

from spectre_ray.config.machine import gpu_load
from spectre_ray.deployments.metrics import Metrics
from spectre_ray.deployments.router_link import RouterLink
from spectre_ray.router.meter import LoadMeter
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import (
    LEASE_TTL_S,
    REPORT_PERIOD_S,
    Load,
    Orders,
    Profile,
    Report,
)
from spectre_ray.worker.client import EngineClient
from spectre_ray.worker.commands import Assign

logger = logging.getLogger(__name__)

_QUIET_REQUESTS = 0.02
_HANDOVER_S = 3 * REPORT_PERIOD_S


class LeaseKeeper:
    """Nothing here is on a request's path: without a router, leases lapse and decoding is plain."""

    def __init__(
        self, engine: EngineClient, profile: Profile, fleet: str, metrics: Metrics
    ) -> None:
        self._metrics = metrics
        self._engine = engine
        self.profile = profile
        self._router = RouterLink(fleet)
        self._orders = Orders(Assign(profile.borrowing.policy), Overrides())
        self._gpus = [] if profile.gpu is None else [profile.gpu]
        self._renewed_at = now = time.monotonic()
        self._meter, self._request_s = LoadMeter(now), 0.0
        engine.on_answer = self._meter.note_answer
        self._task = asyncio.create_task(self._run())

    @property
    def is_lent(self) -> bool:
        return bool(self._orders.assign.lend)

    async def hand_back(self) -> None:
        """A drafter goes on until its targets have heard, so that they miss no deadline."""
        self._task.cancel()
        await self._router.call("leave", self.profile.id)
        if self.is_lent and not self._engine.failure:
            await asyncio.sleep(_HANDOVER_S)

    async def _run(self) -> None:
        while not self._engine.failure:
            report = Report(self.profile, self._load(), self._engine.status, self._orders.overrides)
            self._metrics.record(report.status)  # before the router can end a lease on seeing it
            if orders := await self._router.call("report", report):
                self._renewed_at = time.monotonic()
                self._follow(orders)
            elif time.monotonic() > self._renewed_at + LEASE_TTL_S:
                self._follow(Orders(Assign(self._orders.assign.policy), self._orders.overrides))
            await asyncio.sleep(REPORT_PERIOD_S)
            if self._is_quiet(report):  # a report costs both ends milliseconds
                await asyncio.sleep(REPORT_PERIOD_S)
        await self._router.call("leave", self.profile.id)

    def _is_quiet(self, last: Report) -> bool:
        """Whether it has no users, and the router has heard that it holds its orders."""
        assign, status = self._orders.assign, last.status
        return (
            self._engine.request_s == self._request_s
            and last.load.requests < _QUIET_REQUESTS
            and last.overrides == self._orders.overrides
            and assign.policy is status.policy
            and assign.lend == tuple(status.lent)
            and assign.borrow == tuple(borrowed.lease for borrowed in status.borrowed)
        )

    def _follow(self, orders: Orders) -> None:
        if orders.assign != self._orders.assign:
            self._engine.send(orders.assign)
            _log_change(self._orders.assign, orders.assign)
        self._orders = orders

    def _load(self) -> Load:
        now, status = time.monotonic(), self._engine.status
        self._request_s, target = self._engine.request_s, self.profile.latency_target
        totals = self._request_s, status.lent_s, status.own_s, status.effort
        gpu_utilization, gpu_memory = gpu_load(self._gpus) or (None, None)
        return replace(
            self._meter.measure(*totals, target, now),
            gpu_utilization=gpu_utilization,
            gpu_memory=gpu_memory,
            is_compute_bound=status.is_compute_bound,
            batch_capacity=status.batch_capacity,
            own_strain=status.own_strain,
        )


def _log_change(before: Assign, after: Assign) -> None:
    def roles(assign: Assign) -> set[str]:
        borrowing = {f"borrowing {lease.drafter} over {lease.transport}" for lease in assign.borrow}
        return borrowing | {
            f"drafting for {each.target} over {each.transport}" for each in assign.lend
        }

    for role in sorted(roles(before) - roles(after)):
        logger.info("No longer %s", role)
    for role in sorted(roles(after) - roles(before)):
        logger.info("Now %s", role)
    if before.policy is not after.policy:
        logger.info("The policy is now %s", after.policy)
