"""Sends arrivals on time, whatever became of the earlier ones, and watches the fleet meanwhile."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from itertools import count

from msgspec import structs

from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.client import Server, StatusError, TooSlowError
from spectre_ray.tools.measurement import ratio, this_machine
from spectre_ray.tools.status import DecisionStatus, FleetStatus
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
_POLLS_PER_ANNOUNCEMENT = 5


class OpenLoopDriver:
    """One run. Cancelling `run` makes it return what there is."""

    def __init__(self, server: Server, settings: RunSettings, prompts: PromptMaker) -> None:
        self._server, self._settings, self._prompts = server, settings, prompts
        self._ended: list[RequestRecord] = []
        self._outcomes: Counter[Outcome] = Counter()
        self._snapshots: list[FleetState] = []  # stays empty if the server has no status route
        self._log = DecisionLog()
        self._started_s = time.perf_counter()

    async def run(self, arrivals: Sequence[Arrival]) -> TrafficRun:
        duration_s, cut = duration_of(self._settings.traffic, arrivals), False
        try:
            await self._poll(at_s=0)
            self._started_s = time.perf_counter()
            async with asyncio.TaskGroup() as group:
                watcher = group.create_task(self._watch(len(arrivals)))
                await self._send_all(arrivals)
                await asyncio.sleep(duration_s + self._settings.cooldown_s - self._now_s())
                watcher.cancel()
        except asyncio.CancelledError:
            cut = True
        return TrafficRun(
            spectre_version=SPECTRE_VERSION,
            settings=self._settings,
            duration_s=min(duration_s, self._now_s()),
            elapsed_s=self._now_s(),
            requests=sorted(self._ended, key=lambda request: request.at_s),
            snapshots=self._snapshots,
            decisions=self._log.decisions,
            cut=cut,
            client=this_machine(),
        )

    async def _send_all(self, arrivals: Sequence[Arrival]) -> None:
        async with asyncio.TaskGroup() as group:
            for index, arrival in enumerate(arrivals):
                await asyncio.sleep(arrival.at_s - self._now_s())
                if index - len(self._ended) == self._settings.max_in_flight:
                    self._end(arrival, Outcome.UNSENT)
                else:
                    group.create_task(self._send(index, arrival))

    async def _send(self, index: int, arrival: Arrival) -> None:
        prompt = self._prompts.prompt(index, arrival.prompt_tokens)
        body = {
            "model": arrival.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": arrival.answer_tokens,
            "ignore_eos": True,
            "temperature": self._settings.temperature,
            "seed": self._settings.traffic.seed + index,
            **({} if self._settings.speculation else {"speculation": False}),
        }
        late_s = max(0.0, self._now_s() - arrival.at_s)
        try:
            reply = await self._server.chat(body)
        except ToolError as error:
            self._end(arrival, _outcome_of(error), late_s=late_s, error=str(error))
        except asyncio.CancelledError:
            self._end(arrival, Outcome.CUT, late_s=late_s)
            raise
        else:
            waited_s = self._now_s() - arrival.at_s
            self._end(
                arrival,
                Outcome.OK,
                late_s=late_s,
                prompt_tokens=reply.prompt_tokens or arrival.prompt_tokens,
                answer_tokens=reply.completion_tokens,
                first_token_s=waited_s if reply.ttft_s is None else late_s + reply.ttft_s,
                per_token_s=ratio(reply.decode_s, max(0, reply.completion_tokens - 1)),
                speculation=reply.speculation,
            )

    def _end(self, arrival: Arrival, outcome: Outcome, **known: object) -> None:
        self._ended.append(RequestRecord.of(arrival, outcome, self._now_s(), **known))
        self._outcomes[outcome] += 1

    async def _watch(self, planned: int) -> None:
        for polls in count(1):
            await asyncio.sleep(POLL_S)
            if self._snapshots:
                await self._poll(self._now_s())
            if polls % _POLLS_PER_ANNOUNCEMENT == 0:
                outcomes = "".join(f", {n} {outcome}" for outcome, n in self._outcomes.items())
                announce(f"{self._now_s():.0f} s: {len(self._ended)} of {planned} done{outcomes}")

    async def _poll(self, at_s: float) -> None:
        """Records a change in the fleet."""
        try:
            status = await self._server.status(_POLL_TIMEOUT_S)
        except ToolError as error:
            if not self._snapshots and isinstance(error, StatusError) and error.status == 404:
                return
            snapshot = FleetState(at_s, None)
        else:
            self._log.read(status.decisions, at_s)
            snapshot = state_of(status, at_s)
        if not self._snapshots or snapshot != structs.replace(self._snapshots[-1], at_s=at_s):
            self._snapshots.append(snapshot)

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
                why = "more were made between two polls than the router keeps"
                self.decisions += [DecisionRecord(made_s, "missed", f"{missed} decision(s)", why)]
            if each.number > seen:
                self.decisions += [DecisionRecord(made_s, each.kind, each.subject, each.reason)]
                seen = each.number


def state_of(status: FleetStatus, at_s: float) -> FleetState:
    model_of = {replica.id: replica.model for replica in status.replicas}
    pairs = Counter(
        (model_of[pair.target], model_of[pair.drafter])
        for pair in status.pairings
        if pair.target in model_of and pair.drafter in model_of
    )
    pairings = [PairingCount(*pair, n) for pair, n in sorted(pairs.items())]
    live = {m.name: ReplicaCounts(m.running, m.starting, m.stopping, m.gpus) for m in status.models}
    return FleetState(at_s, live, pairings, any(r.device == "emulated" for r in status.replicas))


def _outcome_of(error: ToolError) -> Outcome:
    if isinstance(error, StatusError) and error.status == 429:
        return Outcome.REFUSED
    return Outcome.TIMEOUT if isinstance(error, TooSlowError) else Outcome.ERROR
