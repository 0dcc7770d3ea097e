"""Sends arrivals on time, whatever became of the earlier ones, and watches the fleet meanwhile."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.client import Server, StatusError, TooSlowError
from spectre_ray.tools.measurement import ratio, this_machine
from spectre_ray.tools.status import DecisionStatus, FleetStatus
from spectre_ray.tools.traffic.figures import is_good
from spectre_ray.tools.traffic.prompt_maker import PromptMaker
from spectre_ray.tools.traffic.record import (
    SPECTRE_VERSION,
    DecisionRecord,
    FleetState,
    Outcome,
    PairingCount,
    ReplicaCounts,
    RequestRecord,
    RunSettings,
    TrafficRun,
)
from spectre_ray.tools.traffic.schedule import Arrival, duration_of

POLL_S = 1.0
_POLL_TIMEOUT_S = 5.0
_ANNOUNCE_S = 5.0


class OpenLoopDriver:
    """One run. Cancelling `run` makes it return what there is."""

    def __init__(self, server: Server, settings: RunSettings, prompts: PromptMaker) -> None:
        self._server, self._settings, self._prompts = server, settings, prompts
        self._requests: list[RequestRecord] = []
        self._snapshots: list[FleetState] = []
        self._log = DecisionLog()
        self._in_flight: set[asyncio.Task[None]] = set()
        self._started_s = time.perf_counter()

    async def run(self, arrivals: Sequence[Arrival]) -> TrafficRun:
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
        return TrafficRun(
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
                self._requests.append(RequestRecord.of(arrival, Outcome.UNSENT, self._now_s()))
            else:
                task = group.create_task(self._send(index, arrival))
                self._in_flight.add(task)
                task.add_done_callback(self._in_flight.discard)

    async def _send(self, index: int, arrival: Arrival) -> None:
        body = self._body(index, arrival)
        late_s = max(0.0, self._now_s() - arrival.at_s)

        def end(outcome: Outcome, **known: object) -> None:
            record = RequestRecord.of(arrival, outcome, self._now_s(), late_s=late_s, **known)
            self._requests.append(record)

        try:
            reply = await self._server.chat(body)
        except ToolError as error:
            end(_outcome_of(error), error=str(error))
        except asyncio.CancelledError:
            end(Outcome.CUT)
            raise
        else:
            waited_s = self._now_s() - arrival.at_s
            end(
                Outcome.OK,
                prompt_tokens=reply.prompt_tokens or arrival.prompt_tokens,
                answer_tokens=reply.completion_tokens,
                first_token_s=waited_s if reply.ttft_s is None else late_s + reply.ttft_s,
                per_token_s=ratio(reply.decode_s, max(0, reply.completion_tokens - 1)),
                speculation=reply.speculation,
            )

    def _body(self, index: int, arrival: Arrival) -> dict[str, object]:
        prompt = self._prompts.prompt(index, arrival.prompt_tokens)
        return {
            "model": arrival.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": arrival.answer_tokens,
            "ignore_eos": True,
            "temperature": self._settings.temperature,
            "seed": self._settings.traffic.seed + index,
            **({} if self._settings.speculation else {"speculation": False}),
        }

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self._poll()

    async def _poll(self, first: bool = False) -> bool:
        """Record a change in the fleet. False if the server has no such route."""
        at_s = 0.0 if first else self._now_s()
        try:
            status = await self._server.status(_POLL_TIMEOUT_S)
        except ToolError as error:
            if first and isinstance(error, StatusError) and error.status == 404:
                return False
            snapshot = FleetState(at_s, None)
        else:
            self._log.read(status.decisions, at_s)
            snapshot = state_of(status, at_s)
        if first or snapshot != structs.replace(self._snapshots[-1], at_s=at_s):
            self._snapshots.append(snapshot)
        return True

    async def _report(self, planned: int) -> None:
        counted = good = failed = 0
        while True:
            await asyncio.sleep(_ANNOUNCE_S)
            new, counted = self._requests[counted:], len(self._requests)
            good += sum(is_good(request, self._settings.target) for request in new)
            failed += sum(request.outcome is not Outcome.OK for request in new)
            line = (
                f"{self._now_s():.0f} s: {counted} of {planned} done, {good} good, "
                f"{failed} failed, {len(self._in_flight)} in flight"
            )
            if self._snapshots and (last := self._snapshots[-1]).models is not None:
                line += f"; replicas {sum(replicas.total for replicas in last.models.values())}"
                line += f", pairings {last.pairing_count}"
            announce(line)

    async def _sleep_until(self, at_s: float) -> None:
        await asyncio.sleep(max(0.0, at_s - self._now_s()))

    def _now_s(self) -> float:
        return time.perf_counter() - self._started_s


class DecisionLog:
    """Gathers the decisions that the router makes after the first reading."""

    def __init__(self) -> None:
        self.decisions: list[DecisionRecord] = []
        self._seen: int | None = None

    def read(self, latest: Sequence[DecisionStatus], at_s: float) -> None:
        seen, self._seen = self._seen, latest[0].number if latest else 0
        if seen is None:
            return
        seen *= seen <= self._seen  # a router that restarts counts from one again
        for each in reversed(latest):
            made_s = max(0.0, at_s - each.age_s)
            if (missed := each.number - seen - 1) > 0:
                reason = "more were made between two polls than the router keeps"
                self.decisions.append(
                    DecisionRecord(made_s, "missed", f"{missed} decision(s)", reason)
                )
            if each.number > seen:
                self.decisions.append(DecisionRecord(made_s, each.kind, each.subject, each.reason))
                seen = each.number


def state_of(status: FleetStatus, at_s: float) -> FleetState:
    models = {
        m.name: ReplicaCounts(
            running=m.running, starting=m.starting, stopping=m.stopping, gpus=m.gpus
        )
        for m in status.models
    }
    model_of = {replica.id: replica.model for replica in status.replicas}
    pairs = Counter(
        (model_of[pair.target], model_of[pair.drafter])
        for pair in status.pairings
        if pair.target in model_of and pair.drafter in model_of
    )
    pairings = [PairingCount(*pair, n) for pair, n in sorted(pairs.items())]
    return FleetState(at_s, models, pairings, any(r.device == "emulated" for r in status.replicas))


def _outcome_of(error: ToolError) -> Outcome:
    if isinstance(error, StatusError) and error.status == 429:
        return Outcome.REFUSED
    return Outcome.TIMEOUT if isinstance(error, TooSlowError) else Outcome.ERROR
