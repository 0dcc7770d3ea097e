"""The course of a soak: faults for the first part, and none for the rest."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from itertools import product

import httpx
import psutil

from spectre_ray.controller.policy import Policy
from spectre_ray.tools.soak.cases import DRAFTER, TARGET, draw_cases
from spectre_ray.tools.soak.fleet import QUEUED_REQUESTS, RUNNING_REQUESTS, Fleet, SoakError, Status
from spectre_ray.tools.soak.reckoning import Rest, bad_answers, leaks, unrest
from spectre_ray.tools.soak.users import Outcome, Temper, Users

_USERS = 4
_OVERLOAD = 10 * (RUNNING_REQUESTS + QUEUED_REQUESTS)
_STORMY_SHARE = 0.6  # a replica that is replaced starts afresh, so a leak shows only in the calm
_RECOVERY_TIMEOUT_S = 300
_LONGEST_PAUSE_S = 30.0
_POLICY_CHANGED = "changes of policy"
_SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_HELD = ("running", "waiting", "kv_blocks_used", "draft_sessions")


class Soak:
    def __init__(self, fleet: Fleet, seconds: float, seed: int, say: Callable[[str], None]) -> None:
        self.users = Users(fleet.http)
        self.events: Counter[str] = Counter()
        self._fleet, self._seconds, self._say = fleet, seconds, say
        self._draw = random.Random(seed)
        self._cases = draw_cases(self._draw)
        self._blows = list(product((TARGET, DRAFTER), ("engine", "replica"), _SIGNALS))
        self._draw.shuffle(self._blows)

    async def run(self) -> list[str]:
        """Returns what is wrong."""
        try:
            faults = await self._storm_then_calm()
        except SoakError as error:
            faults = [str(error)]
        finally:
            left_behind = await self._fleet.stop()
        return [*faults, *left_behind, *bad_answers(self.users.outcomes)]

    async def _storm_then_calm(self) -> list[str]:
        calm_s = (1 - _STORMY_SHARE) * self._seconds
        self._say("Starting a fleet")
        await self._fleet.start()
        self._say(f"Decoding {len(self._cases)} references plainly")
        await self.users.learn_references(self._cases)
        storm = await self._spell("Faults", _STORMY_SHARE * self._seconds, strikes=True)
        before = await self._spell("No faults, to fill the caches", calm_s / 4, strikes=False)
        after = await self._spell("No faults, to look for leaks", calm_s * 3 / 4, strikes=False)
        faults = [*unrest(storm, after), *leaks(before, after)]
        if not self.users.accepted:
            faults.append("no draft was accepted, so speculation was not tested")
        if not self.events[_POLICY_CHANGED]:
            faults.append("no change of policy was accepted")
        return faults

    async def _spell(self, title: str, seconds: float, strikes: bool) -> Rest:
        self._say(f"{title}: {seconds:.0f} s")
        end = time.monotonic() + seconds
        work = [self._user(random.Random(self._draw.random()), end) for _ in range(_USERS)]
        work.append(self._overloads(random.Random(self._draw.random()), end, seconds))
        work.append(self._meddle(random.Random(self._draw.random()), end, seconds, strikes))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        status = await self._fleet.until(
            _is_at_rest, _RECOVERY_TIMEOUT_S, "free every block and session"
        )
        replicas = {replica["id"] for replica in status["replicas"]}
        rest = Rest(self.users.outcomes.copy(), replicas, self._fleet.holdings())
        self._say(f"  at rest, the fleet holds {rest.memory_bytes >> 20} MiB")
        return rest

    async def _user(self, draw: random.Random, end: float) -> None:
        while time.monotonic() < end:
            if await self._visit(draw) is Outcome.REFUSED:
                await asyncio.sleep(1)

    async def _visit(self, draw: random.Random) -> Outcome:
        return await self.users.visit(draw.choice(self._cases), draw.choice(list(Temper)), draw)

    async def _overloads(self, draw: random.Random, end: float, seconds: float) -> None:
        while await _pause(draw, min(4 * _LONGEST_PAUSE_S, seconds / 2), end):
            self._note(f"{_OVERLOAD} requests at once")
            await asyncio.gather(*(self._visit(draw) for _ in range(_OVERLOAD)))

    async def _meddle(self, draw: random.Random, end: float, seconds: float, strikes: bool) -> None:
        while await _pause(draw, min(_LONGEST_PAUSE_S, seconds / 8), end):
            policy = draw.choice([each for each in Policy if each is not Policy.OFF])
            with contextlib.suppress(httpx.HTTPError):
                change = {"model": TARGET, "policy": policy}
                response = await self._fleet.http.post("/fleet/policy", json=change, timeout=30)
                self.events[_POLICY_CHANGED] += response.is_success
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
        self.events[event] += 1
        self._say(f"  {event}, after {self.users.outcomes.total()} requests")


async def _pause(draw: random.Random, longest_s: float, end: float) -> bool:
    await asyncio.sleep(min(draw.uniform(0.25, 1) * longest_s, max(0, end - time.monotonic())))
    return time.monotonic() < end


def _is_whole(status: Status) -> bool:
    return sorted(replica["model"] for replica in status["replicas"]) == sorted([TARGET, DRAFTER])


def _is_at_rest(status: Status) -> bool:
    is_empty = not any(replica[count] for replica in status["replicas"] for count in _HELD)
    return _is_whole(status) and is_empty and bool(status["pairings"])
