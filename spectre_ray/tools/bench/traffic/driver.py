"""Sends arrivals on time, whatever became of the earlier ones, and watches the fleet meanwhile."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from spectre_ray.tools.bench.client import Server
from spectre_ray.tools.bench.errors import BenchError, StatusError, TooSlowError
from spectre_ray.tools.bench.machine import this_machine
from spectre_ray.tools.bench.stats import ratio
from spectre_ray.tools.bench.traffic.figures import is_good
from spectre_ray.tools.bench.traffic.result import (
    SPECTRE_VERSION,
    Outcome,
    Request,
    Run,
    Settings,
    Snapshot,
)
from spectre_ray.tools.bench.traffic.schedule import Arrival, duration_of
from spectre_ray.tools.bench.traffic.status import DecisionLog, snapshot_of
from spectre_ray.tools.bench.traffic.texts import Texts

POLL_S = 1.0
POLL_TIMEOUT_S = 5.0
ANNOUNCE_S = 5.0


class Driver:
    """One run. Cancelling `run` makes it return what there is."""

    def __init__(
        self, server: Server, settings: Settings, texts: Texts, announce: Callable[[str], None]
    ) -> None:
        self._server, self._settings, self._texts = server, settings, texts
        self._announce = announce
        self._requests: list[Request] = []
        self._snapshots: list[Snapshot] = []
        self._log = DecisionLog()
        self._in_flight: set[asyncio.Task[None]] = set()
        self._started_s = time.perf_counter()

    async def run(self, arrivals: Sequence[Arrival]) -> Run:
        duration_s, cut = duration_of(self._settings.traffic, arrivals), False
        try:
            has_status = await self._poll(first=True)
            self._started_s = time.perf_counter()
            async with asyncio.TaskGroup() as group:
                watchers = [group.create_task(self._watch())] if has_status else []
                watchers.append(group.create_task(self._report(len(arrivals))))
                await self._send_all(arrivals, group)
                await self._sleep_until(duration_s + self._settings.cooldown_s)
                if self._in_flight:
                    await asyncio.wait(self._in_flight)
                for watcher in watchers:
                    watcher.cancel()
        except asyncio.CancelledError:
            cut = True
        return Run(
            spectre_version=SPECTRE_VERSION,
            settings=self._settings,
            duration_s=min(duration_s, self._now_s()),
            elapsed_s=self._now_s(),
            requests=sorted(self._requests, key=lambda request: request.at_s),
            snapshots=self._snapshots,
            decisions=self._log.decisions,
            cut=cut,
            client=this_machine(),
        )

    async def _send_all(self, arrivals: Sequence[Arrival], group: asyncio.TaskGroup) -> None:
        for index, arrival in enumerate(arrivals):
            await self._sleep_until(arrival.at_s)
            if len(self._in_flight) == self._settings.max_in_flight:
                self._requests.append(self._ended(arrival, Outcome.UNSENT))
            else:
                task = group.create_task(self._send(index, arrival))
                self._in_flight.add(task)
                task.add_done_callback(self._in_flight.discard)

    async def _send(self, index: int, arrival: Arrival) -> None:
        body = self._body(index, arrival)
        late_s = max(0.0, self._now_s() - arrival.at_s)
        try:
            reply = await self._server.chat(body)
        except BenchError as error:
            request = self._ended(arrival, _outcome_of(error), late_s)
            self._requests.append(structs.replace(request, error=str(error)))
            return
        except asyncio.CancelledError:
            self._requests.append(self._ended(arrival, Outcome.CUT, late_s))
            raise
        request = self._ended(arrival, Outcome.OK, late_s)
        self._requests.append(
            structs.replace(
                request,
                prompt_tokens=reply.prompt_tokens or arrival.prompt_tokens,
                answer_tokens=reply.completion_tokens,
                first_token_s=request.latency_s if reply.ttft_s is None else late_s + reply.ttft_s,
                per_token_s=ratio(reply.decode_s, max(0, reply.completion_tokens - 1)),
                speculation=reply.speculation,
            )
        )

    def _body(self, index: int, arrival: Arrival) -> dict[str, object]:
        prompt = self._texts.prompt(index, arrival.prompt_tokens)
        return {
            "model": arrival.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": arrival.answer_tokens,
            "ignore_eos": True,
            "temperature": self._settings.temperature,
            "seed": self._settings.traffic.seed + index,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            # Not seeded: a second run must not find the first one's prompts in the cache.
            "cache_salt": secrets.token_hex(16),
            "cache_prompt": False,
            **({} if self._settings.speculation else {"speculation": False}),
        }

    def _ended(self, arrival: Arrival, outcome: Outcome, late_s: float = 0.0) -> Request:
        return Request(
            at_s=arrival.at_s,
            model=arrival.model,
            outcome=outcome,
            prompt_tokens=arrival.prompt_tokens,
            answer_tokens=0,
            latency_s=max(0.0, self._now_s() - arrival.at_s),
            late_s=late_s,
        )

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self._poll()

    async def _poll(self, first: bool = False) -> bool:
        """Record a change in the fleet. False if the server has no such route."""
        at_s = 0.0 if first else self._now_s()
        try:
            body = await replace(self._server, timeout_s=POLL_TIMEOUT_S).get("/fleet/status")
        except BenchError as error:
            if first and isinstance(error, StatusError) and error.status == 404:
                return False
            body = b""
        self._log.read(body, at_s)
        snapshot = snapshot_of(body, at_s)
        if first or snapshot != structs.replace(self._snapshots[-1], at_s=at_s):
            self._snapshots.append(snapshot)
        return True

    async def _report(self, planned: int) -> None:
        counted = good = failed = 0
        while True:
            await asyncio.sleep(ANNOUNCE_S)
            new, counted = self._requests[counted:], len(self._requests)
            good += sum(is_good(request, self._settings.target) for request in new)
            failed += sum(request.outcome is not Outcome.OK for request in new)
            line = (
                f"{self._now_s():.0f} s: {counted} of {planned} done, {good} good, "
                f"{failed} failed, {len(self._in_flight)} in flight"
            )
            if self._snapshots and (last := self._snapshots[-1]).models is not None:
                line += f"; replicas {sum(replicas.total for replicas in last.models.values())}"
                line += f", pairings {sum(pair.count for pair in last.pairings)}"
            self._announce(line)

    async def _sleep_until(self, at_s: float) -> None:
        await asyncio.sleep(max(0.0, at_s - self._now_s()))

    def _now_s(self) -> float:
        return time.perf_counter() - self._started_s


def _outcome_of(error: BenchError) -> Outcome:
    if isinstance(error, StatusError) and error.status == 429:
        return Outcome.REFUSED
    return Outcome.TIMEOUT if isinstance(error, TooSlowError) else Outcome.ERROR
