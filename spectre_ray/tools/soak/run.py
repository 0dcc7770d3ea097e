"""The course of a soak, with faults for its first part, and the checks that it must pass."""

import asyncio
import contextlib
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil
import typer

from spectre_ray.controller.policy import Policy
from spectre_ray.terminal import printable
from spectre_ray.tools import ToolError
from spectre_ray.tools.soak.clients import ClientKind, Clients, Ending, draw_cases
from spectre_ray.tools.soak.fleet import (
    DRAFTER,
    QUEUED_REQUESTS,
    RUNNING_REQUESTS,
    TARGET,
    ProcessUsage,
    SoakFleet,
)
from spectre_ray.tools.status import FleetStatus

_CLIENTS = 4
_OVERLOAD = 10 * (RUNNING_REQUESTS + QUEUED_REQUESTS)
_FAULTY_SHARE = 0.6  # a replica that is replaced starts afresh, so a leak shows only in the calm
_RECOVERY_TIMEOUT_S = 300
_LONGEST_PAUSE_S = 30.0
_POLICY_CHANGED = "changes of policy"
_SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_LOG_CHARS = 8000
_LEAK_SHARE, _LEAK_BYTES, _LEAK_DESCRIPTORS = 0.05, 16 << 20, 8


class IdleState(NamedTuple):
    endings: Counter[Ending]  # of every request so far
    replicas: set[str]
    usage: dict[psutil.Process, ProcessUsage]

    @property
    def memory_bytes(self) -> int:
        return sum(each.memory_bytes for each in self.usage.values())


def run_soak(target: str, drafter: str, seconds: float, seed: int) -> None:
    with tempfile.TemporaryDirectory(prefix="spectre-soak-") as folder:
        fleet = SoakFleet(target, drafter, Path(folder))
        soak = _Soak(fleet, seconds, seed)
        faults = asyncio.run(soak.run())
        for counts in (soak.events, soak.clients.endings, soak.clients.remarks):
            for what, count in counts.most_common():
                typer.echo(f"{count:7}  {printable(what)}")
        typer.echo(f"{soak.clients.accepted:7}  draft tokens accepted")
        if faults:
            typer.echo(f"The fleet said:\n{fleet.log.read_text(errors='replace')[-_LOG_CHARS:]}")
            raise ToolError("\n".join(faults))
    typer.echo("Passed: no answer differed, and nothing was left behind.")


class _Soak:
    def __init__(self, fleet: SoakFleet, seconds: float, seed: int) -> None:
        self.clients = Clients(fleet.server)
        self.events: Counter[str] = Counter()
        self._fleet, self._seconds = fleet, seconds
        self._draw = random.Random(seed)
        self._cases = draw_cases(self._draw)
        self._faults = list(product((TARGET, DRAFTER), ("engine", "replica"), _SIGNALS))
        self._draw.shuffle(self._faults)

    async def run(self) -> list[str]:
        """Returns what is wrong."""
        try:
            faults = await self._phases()
        except ToolError as error:
            faults = [str(error)]
        finally:
            left_behind = await self._fleet.stop()
        return [*faults, *left_behind, *_bad_answers(self.clients.endings)]

    async def _phases(self) -> list[str]:
        calm_s = (1 - _FAULTY_SHARE) * self._seconds
        typer.echo("Starting a fleet")
        await self._fleet.start()
        typer.echo(f"Decoding {len(self._cases)} references plainly")
        await self.clients.learn_references(self._cases)
        faulty = await self._phase("Faults", _FAULTY_SHARE * self._seconds, with_faults=True)
        before = await self._phase("No faults, to fill the caches", calm_s / 4, with_faults=False)
        after = await self._phase("No faults, to look for leaks", calm_s * 3 / 4, with_faults=False)
        faults = [*failures_without_faults(faulty, after), *leaks(before, after)]
        if not self.clients.accepted:
            faults.append("no draft was accepted, so speculation was not tested")
        if not self.events[_POLICY_CHANGED]:
            faults.append("no change of policy was accepted")
        return faults

    async def _phase(self, title: str, seconds: float, with_faults: bool) -> IdleState:
        typer.echo(f"{title}: {seconds:.0f} s")
        end = time.monotonic() + seconds
        draws = [random.Random(self._draw.random()) for _ in range(_CLIENTS + 2)]
        work = [self._client(draw, end) for draw in draws[:_CLIENTS]]
        work.append(self._overloads(draws[-2], end, seconds))
        work.append(self._disturb(draws[-1], end, seconds, with_faults))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        status = await self._fleet.until(
            _is_at_rest, _RECOVERY_TIMEOUT_S, "free every block and session"
        )
        replicas = {replica.id for replica in status.replicas}
        rest = IdleState(self.clients.endings.copy(), replicas, self._fleet.usage())
        typer.echo(f"  at rest, the fleet holds {rest.memory_bytes >> 20} MiB")
        return rest

    async def _client(self, draw: random.Random, end: float) -> None:
        while time.monotonic() < end:
            if await self._visit(draw) is Ending.REFUSED:
                await asyncio.sleep(1)

    async def _visit(self, draw: random.Random) -> Ending:
        case, kind = draw.choice(self._cases), draw.choice(list(ClientKind))
        return await self.clients.visit(case, kind, draw)

    async def _overloads(self, draw: random.Random, end: float, seconds: float) -> None:
        while await _pause(draw, min(4 * _LONGEST_PAUSE_S, seconds / 2), end):
            self._note(f"{_OVERLOAD} requests at once")
            await asyncio.gather(*(self._visit(draw) for _ in range(_OVERLOAD)))

    async def _disturb(
        self, draw: random.Random, end: float, seconds: float, with_faults: bool
    ) -> None:
        while await _pause(draw, min(_LONGEST_PAUSE_S, seconds / 8), end):
            policy = draw.choice([each for each in Policy if each is not Policy.OFF])
            with contextlib.suppress(ToolError):
                await self._fleet.server.set_policy(TARGET, policy)
                self.events[_POLICY_CHANGED] += 1
            if with_faults:
                await self._inject_fault()

    async def _inject_fault(self) -> None:
        """Each kind of fault comes in turn, and the next only once the fleet is whole again."""
        self._faults.append(self._faults.pop(0))
        model, part, fault = self._faults[-1]
        status = await self._fleet.until(_is_whole, _RECOVERY_TIMEOUT_S, "recover")
        (victim,) = [each for each in status.replicas if each.model == model]
        with contextlib.suppress(psutil.NoSuchProcess):
            engine = self._fleet.own(victim.pid)
            pid = engine.ppid() if part == "replica" else engine.pid
            self._fleet.own(pid).send_signal(_SIGNALS[fault])
            self._note(f"the {model}'s {part} {fault}")

        def is_replaced(status: FleetStatus) -> bool:
            return _is_whole(status) and all(r.id != victim.id for r in status.replicas)

        await self._fleet.until(is_replaced, _RECOVERY_TIMEOUT_S, f"replace the {model}")

    def _note(self, event: str) -> None:
        self.events[event] += 1
        typer.echo(f"  {event}, after {self.clients.endings.total()} requests")


async def _pause(draw: random.Random, longest_s: float, end: float) -> bool:
    await asyncio.sleep(min(draw.uniform(0.25, 1) * longest_s, max(0, end - time.monotonic())))
    return time.monotonic() < end


def _is_whole(status: FleetStatus) -> bool:
    return sorted(replica.model for replica in status.replicas) == sorted([TARGET, DRAFTER])


def _is_at_rest(status: FleetStatus) -> bool:
    held = (r.running + r.waiting + r.kv_blocks_used + r.draft_sessions for r in status.replicas)
    return _is_whole(status) and not any(held) and bool(status.pairings)


def _bad_answers(endings: Counter[Ending]) -> Iterator[str]:
    for bad in (Ending.WRONG, Ending.UNCLEAR):
        if endings[bad]:
            yield f"{endings[bad]} request(s): {bad}"


def failures_without_faults(before: IdleState, after: IdleState) -> Iterator[str]:
    """Between the two, nothing was done to the fleet but to load it."""
    since = after.endings - before.endings
    if since[Ending.ERROR]:
        yield f"{since[Ending.ERROR]} request(s) failed after the faults had ended"
    if not since[Ending.RIGHT]:
        yield "no request was answered after the faults had ended"
    for replica in sorted(before.replicas - after.replicas):
        yield f"{replica} was lost after the faults had ended"


def leaks(before: IdleState, after: IdleState) -> Iterator[str]:
    for process in before.usage.keys() & after.usage.keys():
        name, early, opened = before.usage[process]
        _, late, now_open = after.usage[process]
        if late - early > max(_LEAK_BYTES, _LEAK_SHARE * early):
            yield f"{name} grew from {early >> 20} to {late >> 20} MiB"
        if now_open - opened > _LEAK_DESCRIPTORS:
            yield f"{name} went from {opened} to {now_open} open sockets and files"
