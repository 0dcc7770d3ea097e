"""The course of a soak: faults for the first part, none for the rest, and then the reckoning."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import httpx
import psutil

from spectre_ray.controller.controller import Policy
from spectre_ray.soak.cases import DRAFTER, TARGET, draw_cases
from spectre_ray.soak.fleet import QUEUED_REQUESTS, RUNNING_REQUESTS, Fleet, Holding, Status
from spectre_ray.soak.users import Outcome, Temper, Users

_USERS = 4
_OVERLOAD = 10 * (RUNNING_REQUESTS + QUEUED_REQUESTS)
_STORMY_SHARE = 0.6  # a replica that is replaced starts afresh, so a leak shows only in the calm
_RECOVERY_TIMEOUT_S = 300
_LONGEST_PAUSE_S = 30.0
_LEAK_SHARE, _LEAK_BYTES, _LEAK_DESCRIPTORS = 0.05, 16 << 20, 8
_SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_HELD = ("running", "waiting", "kv_blocks_used", "draft_sessions")

Holdings = dict[psutil.Process, Holding]


@dataclass(frozen=True)
class Findings:
    outcomes: Counter[Outcome]
    remarks: Counter[str]
    accepted: int
    events: Counter[str]
    memory_bytes: tuple[int, int]  # of the whole fleet at rest, early in the calm and after it
    faults: list[str]


class Soak:
    def __init__(self, fleet: Fleet, seconds: float, seed: int, say: Callable[[str], None]) -> None:
        self._fleet, self._seconds, self._say = fleet, seconds, say
        self._draw = random.Random(seed)
        self._cases = draw_cases(self._draw)
        self._users = Users(fleet.http)
        self._events: Counter[str] = Counter()
        self._blows = list(product((TARGET, DRAFTER), ("engine", "replica"), _SIGNALS))
        self._draw.shuffle(self._blows)

    async def run(self) -> Findings:
        fleet, users, calm_s = self._fleet, self._users, (1 - _STORMY_SHARE) * self._seconds
        try:
            self._say("Starting a fleet")
            await fleet.start()
            self._say(f"Decoding {len(self._cases)} references plainly")
            await users.learn_references(self._cases)
            await self._spell("Faults", _STORMY_SHARE * self._seconds, strikes=True)
            before = await self._spell("No faults, to fill the caches", calm_s / 4, strikes=False)
            after = await self._spell("No faults, to look for leaks", calm_s * 3 / 4, strikes=False)
        finally:
            self._say("Stopping the fleet")
            faults = await fleet.stop()
        faults += _leaks(before, after)
        faults += [
            f"{users.outcomes[bad]} request(s): {bad}"
            for bad in (Outcome.WRONG, Outcome.UNCLEAR)
            if users.outcomes[bad]
        ]
        if not users.accepted:
            faults.append("no draft was accepted, so speculation was not tested")
        early, late = (sum(each.memory_bytes for each in held.values()) for held in (before, after))
        return Findings(
            users.outcomes, users.remarks, users.accepted, self._events, (early, late), faults
        )

    async def _spell(self, title: str, seconds: float, strikes: bool) -> Holdings:
        """Returns what each process holds once the fleet is at rest again."""
        self._say(f"{title}: {seconds:.0f} s")
        end = time.monotonic() + seconds
        work = [self._user(random.Random(self._draw.random()), end) for _ in range(_USERS)]
        work.append(self._overloads(random.Random(self._draw.random()), end, seconds))
        work.append(self._meddle(random.Random(self._draw.random()), end, seconds, strikes))
        await asyncio.gather(*work)
        await self._fleet.until(_is_at_rest, _RECOVERY_TIMEOUT_S, "free every block and session")
        return self._fleet.holdings()

    async def _user(self, draw: random.Random, end: float) -> None:
        while time.monotonic() < end:
            if await self._visit(draw) is Outcome.REFUSED:
                await asyncio.sleep(1)

    async def _visit(self, draw: random.Random) -> Outcome:
        return await self._users.visit(draw.choice(self._cases), draw.choice(list(Temper)), draw)

    async def _overloads(self, draw: random.Random, end: float, seconds: float) -> None:
        while await _pause(draw, min(4 * _LONGEST_PAUSE_S, seconds / 2), end):
            self._note(f"{_OVERLOAD} requests at once")
            await asyncio.gather(*(self._visit(draw) for _ in range(_OVERLOAD)))

    async def _meddle(self, draw: random.Random, end: float, seconds: float, strikes: bool) -> None:
        while await _pause(draw, min(_LONGEST_PAUSE_S, seconds / 8), end):
            policy = draw.choice([each for each in Policy if each is not Policy.OFF])
            with contextlib.suppress(httpx.HTTPError):
                await self._fleet.http.post(
                    "/fleet/policy", json={"model": TARGET, "policy": policy}
                )
            if strikes:
                await self._strike()

    async def _strike(self) -> None:
        """Each kind of blow comes in turn, and the next only once the fleet is whole again."""
        self._blows.append(self._blows.pop(0))
        model, part, blow = self._blows[-1]
        status = await self._fleet.until(_is_whole, _RECOVERY_TIMEOUT_S, "recover")
        (victim,) = [each for each in status["replicas"] if each["model"] == model]
        with contextlib.suppress(psutil.NoSuchProcess):
            engine = self._fleet.own(victim["pid"])
            self._fleet.own(engine.ppid() if part == "replica" else engine.pid).send_signal(
                _SIGNALS[blow]
            )
            self._note(f"the {model}'s {part} {blow}")

        def is_replaced(status: Status) -> bool:
            return _is_whole(status) and all(r["id"] != victim["id"] for r in status["replicas"])

        await self._fleet.until(is_replaced, _RECOVERY_TIMEOUT_S, f"replace the {model}")

    def _note(self, event: str) -> None:
        self._events[event] += 1
        self._say(f"  {event}, after {self._users.outcomes.total()} requests")


async def _pause(draw: random.Random, longest_s: float, end: float) -> bool:
    await asyncio.sleep(min(draw.uniform(0.25, 1) * longest_s, max(0, end - time.monotonic())))
    return time.monotonic() < end


def _is_whole(status: Status) -> bool:
    return sorted(replica["model"] for replica in status["replicas"]) == sorted([TARGET, DRAFTER])


def _is_at_rest(status: Status) -> bool:
    is_empty = not any(replica[count] for replica in status["replicas"] for count in _HELD)
    return _is_whole(status) and is_empty and bool(status["pairings"])


def _leaks(before: Holdings, after: Holdings) -> Iterator[str]:
    for process in before.keys() & after.keys():
        (name, early, opened), (_, late, now_open) = before[process], after[process]
        if late - early > max(_LEAK_BYTES, _LEAK_SHARE * early):
            yield f"{name} grew from {early >> 20} to {late >> 20} MiB"
        if now_open - opened > _LEAK_DESCRIPTORS:
            yield f"{name} went from {opened} to {now_open} open sockets and files"
