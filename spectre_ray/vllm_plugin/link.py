"""An outside target's line to its fleet: a thread that reports its load and renews its lease."""

import logging
import threading
import time
from collections.abc import Callable

import httpx2
from msgspec import DecodeError, json
from msgspec.structs import replace

from spectre_ray.channel.lease import Address
from spectre_ray.controller.policy import Policy
from spectre_ray.router.meter import LoadMeter
from spectre_ray.router.outside import Description, OutsideOrders, OutsideReport
from spectre_ray.router.reports import LEASE_TTL_S, REPORT_PERIOD_S, REPORT_TTL_S
from spectre_ray.speculation.ledger import Waits
from spectre_ray.speculation.outside_target import OutsideTarget
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.status import target_status

logger = logging.getLogger(__name__)

FAILED = "The plugin has failed. This server goes on without drafts"

_RETRY_S = 2.0
_SUMMARY_PERIOD_S = 10.0


class _RefusedError(Exception):
    """The fleet has answered that this target may not borrow."""


class FleetLink:
    """No step of the engine waits for the fleet. Hold `lock` while you use the target."""

    def __init__(
        self,
        target: OutsideTarget,
        description: Description,
        public_key: str,
        running: Callable[[], int],
        url: str,
        key: str | None,
    ) -> None:
        self.lock = threading.Lock()
        self._target, self._description, self._running = target, description, running
        self._address, self._url = Address("", None, public_key), url
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._assign = Assign(description.policy)
        self._trouble: str | None = None
        self._reported_at = self._renewed_at = self._summed_at = now = time.monotonic()
        self._meter, self._request_s, self._busy_s = LoadMeter(now), 0.0, 0.0
        self._summed = Waits()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="spectre-link", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """The fleet takes the lease back once the reports have ceased."""
        self._stopping.set()

    def _run(self) -> None:
        try:
            direct = httpx2.HTTPTransport()  # a proxy from the environment would see the key
            with httpx2.Client(
                transport=direct, headers=self._headers, timeout=REPORT_TTL_S
            ) as http:
                while not self._stopping.wait(_RETRY_S if self._trouble else REPORT_PERIOD_S):
                    self._renew(http, self._report())
        except Exception:
            logger.exception(FAILED)
        with self.lock:
            self._target.set_policy(Policy.OFF)
            self._target.set_leases(())

    def _renew(self, http: httpx2.Client, report: OutsideReport) -> None:
        try:
            orders = self._send(http, report)
        except (_RefusedError, httpx2.HTTPError, DecodeError) as error:
            trouble = str(error).partition("\n")[0] or type(error).__name__
            if trouble != self._trouble:
                logger.warning("The fleet at %s lends no drafter for now: %s", self._url, trouble)
            self._trouble = trouble
            has_lapsed = time.monotonic() > self._renewed_at + LEASE_TTL_S
            if has_lapsed or isinstance(error, _RefusedError):
                self._follow(Assign(self._assign.policy))
            return
        if self._trouble:
            logger.info("The fleet at %s answers", self._url)
        self._trouble = None
        if orders.assign:
            self._renewed_at = time.monotonic()
            self._follow(orders.assign)

    def _send(self, http: httpx2.Client, report: OutsideReport) -> OutsideOrders:
        response = http.put(self._url, content=json.encode(report))
        if response.status_code in (400, 401, 403, 409, 421):
            raise _RefusedError(f"HTTP {response.status_code}, {response.text[:300]!r}")
        return json.decode(response.raise_for_status().content, type=OutsideOrders)

    def _report(self) -> OutsideReport:
        now, running = time.monotonic(), self._running()
        elapsed_s, self._reported_at = now - self._reported_at, now
        self._request_s += running * elapsed_s
        self._busy_s += bool(running) * elapsed_s
        with self.lock:
            if not running:
                self._target.rest()
            status = target_status(self._target, self._address, now)
        status = replace(status, running=running, own_s=self._busy_s)
        load = self._meter.measure(self._request_s, 0.0, self._busy_s, status.effort, None, now)
        if now >= self._summed_at + _SUMMARY_PERIOD_S:
            _log_waits(self._summed, status.waits)
            self._summed, self._summed_at = status.waits, now
        load = replace(load, is_compute_bound=status.is_compute_bound)
        return OutsideReport(1, self._description, load, status)

    def _follow(self, assign: Assign) -> None:
        if assign == self._assign:
            return
        with self.lock:
            self._target.set_policy(assign.policy)
            self._target.set_leases(assign.borrow)
        if assign.borrow != self._assign.borrow:
            drafters = ", ".join(lease.drafter for lease in assign.borrow)
            logger.info("Now borrowing %s", drafters or "no drafter; `spectre status` says why")
        self._assign = assign


def _log_waits(before: Waits, after: Waits) -> None:
    if rounds := after.rounds - before.rounds:
        wait_s, round_s = after.wait_s - before.wait_s, after.round_s - before.round_s
        logger.info(
            "Getting drafts took %.2f ms a step, %.1f%% of the last %d steps' time",
            1000 * wait_s / rounds,
            100 * wait_s / round_s,
            rounds,
        )
