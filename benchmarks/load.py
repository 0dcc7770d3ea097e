"""What streaming and short requests cost a fleet, on emulated replicas.

Serve serve_configs/emulated.yaml, and then:

    python -m benchmarks.load streams [--rows 16,128]
    python -m benchmarks.load requests [--urls URL,URL]
    python -m benchmarks.load burst
    python -m benchmarks.load kill

`streams` alternates waves of unstreamed and streamed requests. `requests` sends short ones, to each
fleet in turn. `burst` sends 500 streams at once. `kill` kills one of two gateways while short
requests arrive. CPU time is over all of a fleet's processes, less what they take at rest.
"""

import argparse
import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar

import aiohttp  # whose client takes a fifth of the CPU that httpx would take from the fleet
import numpy as np
import psutil

from benchmarks.driver import URL
from spectre_ray.tools.measurement import speed_up_interval, spell, this_machine

T = TypeVar("T")

_ROLES = {
    "ProxyActor": "proxy",
    "haproxy": "proxy",
    ":gateway": "gateway",
    ":model:": "replicas",
    "worker.process": "engines",
}
_REST_S, _SHORT_TOKENS, _USERS = 5.0, 12, 8


class Fleet:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self.url, self._http, self._model = url, http, model
        self._resting: dict[str, float] = {}  # cores, by role
        self._roles: dict[psutil.Process, str] = {}

    async def prepare(self) -> None:
        await asyncio.gather(*(self.complete(seed, 64, bool(seed % 2)) for seed in range(32)))
        async with self._http.get(f"{self.url}/fleet/status") as response:
            engine = psutil.Process((await response.json())["replicas"][0]["pid"])
        launcher = next(each for each in engine.parents() if each.name() == "raylet").parent()
        assert launcher
        for process in (launcher, *launcher.children(recursive=True)):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline()[:3])
                self._roles[process] = next(
                    (r for key, r in _ROLES.items() if key in title), "other"
                )
        _, spent = await self.metered(asyncio.sleep(_REST_S))
        self._resting = {role: seconds / _REST_S for role, seconds in spent.items()}

    async def complete(self, seed: int, tokens: int, stream: bool) -> list[float]:
        """When it was sent, and when each read of its answer ended."""
        body = {"model": self._model, "prompt": "Once upon a time", "max_tokens": tokens}
        body |= {"seed": seed, "stream": stream, "stream_options": {"include_usage": True}}
        times, tail = [time.monotonic()], b""
        async with self._http.post(f"{self.url}/v1/completions", json=body) as response:
            response.raise_for_status()
            async for data in response.content.iter_any():
                times.append(time.monotonic())
                tail = (tail + data)[-1000:]
        assert b'"completion_tokens":%d,' % tokens in tail, tail
        return times

    def processes(self, role: str) -> list[psutil.Process]:
        return [process for process, its in self._roles.items() if its == role]

    async def outcome(self, seed: int) -> tuple[str, float]:
        """Of a short stream, and its seconds."""
        started = time.monotonic()
        try:
            await self.complete(seed, _SHORT_TOKENS, stream=True)
        except aiohttp.ClientError as error:
            return str(getattr(error, "status", "cut off")), time.monotonic() - started
        return "200", time.monotonic() - started

    async def metered(self, work: Awaitable[T]) -> tuple[T, Counter[str]]:
        before, started = self._cpu_s(), time.monotonic()
        result = await work
        spent, elapsed_s = self._cpu_s(), time.monotonic() - started
        spent.subtract({r: before[r] + self._resting.get(r, 0) * elapsed_s for r in before})
        return result, spent

    def _cpu_s(self) -> Counter[str]:
        totals: Any = Counter()
        for process, role in self._roles.items():
            with suppress(psutil.NoSuchProcess):
                totals[role] += sum(process.cpu_times()[:2])
        return Counter(totals)


def by_role(spent: Counter[str], scale: float) -> str:
    parts = ", ".join(
        f"{role} {scale * spent[role]:.2f}" for role in dict.fromkeys([*_ROLES.values(), "other"])
    )
    return f"{scale * spent.total():.2f} ({parts})"


async def streams(fleet: Fleet, rows: int, options: argparse.Namespace) -> None:
    waves: dict[bool, list[tuple[int, float]]] = {False: [], True: []}
    spent, gaps, firsts = {False: Counter[str](), True: Counter[str]()}, [], []
    for wave in range(options.waves):
        for stream in (wave % 2 == 1, wave % 2 == 0):
            seeds = range(wave * rows, (wave + 1) * rows)
            calls = (fleet.complete(seed, options.tokens, stream) for seed in seeds)
            answers, cpu_s = await fleet.metered(asyncio.gather(*calls))
            waves[stream].append((rows * options.tokens, sum(t[-1] - t[0] for t in answers) / rows))
            spent[stream].update(cpu_s)
            for times in answers * stream:
                firsts.append(times[1] - times[0])
                gaps += [later - earlier for earlier, later in pairwise(times[1:])]
    tokens = options.waves * rows * options.tokens
    rates = {stream: tokens / sum(seconds for _, seconds in each) for stream, each in waves.items()}
    interval = speed_up_interval(waves[False], waves[True])
    print(f"{rows} requests: {rates[False]:.0f} tokens/s unstreamed, {rates[True]:.0f} streamed")
    print(f"  ratio {rates[True] / rates[False]:.2f} {spell(interval, '.2f') if interval else ''}")
    median, most, longest = np.quantile(gaps, [0.5, 0.99, 1])
    print(f"  gaps: median {median:.3f} s, 99% under {most:.3f}, longest {longest:.3f}")
    print(f"  first token: median {np.median(firsts):.3f} s, longest {max(firsts):.3f}")
    for stream, name in ((False, "unstreamed"), (True, "streamed")):
        print(f"  CPU seconds for 100,000 tokens, {name}: {by_role(spent[stream], 1e5 / tokens)}")


async def requests(fleets: list[Fleet], stream: bool, options: argparse.Namespace) -> None:
    async def user(fleet: Fleet, first_seed: int) -> None:
        for seed in range(first_seed, options.requests, _USERS):
            await fleet.complete(seed, _SHORT_TOKENS, stream)

    spent = {fleet: Counter[str]() for fleet in fleets}
    for wave in range(options.waves):
        for fleet in fleets[:: -1 if wave % 2 else 1]:
            users = asyncio.gather(*(user(fleet, seed) for seed in range(_USERS)))
            spent[fleet].update((await fleet.metered(users))[1])
    print(f"CPU ms for a request of {_SHORT_TOKENS} tokens, {'' if stream else 'un'}streamed:")
    for fleet, seconds in spent.items():
        print(f"  {fleet.url} {by_role(seconds, 1e3 / (options.waves * options.requests))}")


async def burst(fleet: Fleet) -> None:
    tally(await asyncio.gather(*map(fleet.outcome, range(500))))


async def kill(fleet: Fleet) -> None:
    (victim, _), calls = fleet.processes("gateway"), []
    for seed in range(200):
        if seed == 40:
            victim.kill()
        calls.append(asyncio.create_task(fleet.outcome(seed)))
        await asyncio.sleep(0.05)
    outcomes = await asyncio.gather(*calls)
    for title, part in (("Sent before the kill", outcomes[:40]), ("After it", outcomes[40:])):
        print(title)
        tally(part)


def tally(outcomes: list[tuple[str, float]]) -> None:
    for status in sorted({status for status, _ in outcomes}):
        times = [seconds for each, seconds in outcomes if each == status]
        first, median, last = np.quantile(times, [0, 0.5, 1])
        print(f"  {len(times)} × {status}: after {first:.2f} to {last:.2f} s, median {median:.2f}")


async def measure(options: argparse.Namespace) -> None:
    print(f"Emulated devices. {this_machine()}")
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as http:
        fleets = [Fleet(http, url, options.model) for url in options.urls.split(",")]
        for fleet in fleets:
            await fleet.prepare()
        if options.what == "streams":
            for rows in map(int, options.rows.split(",")):
                await streams(fleets[0], rows, options)
        elif options.what == "requests":
            for stream in (False, True):
                await requests(fleets, stream, options)
        else:
            await (burst if options.what == "burst" else kill)(fleets[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["streams", "requests", "burst", "kill"])
    parser.add_argument("--urls", default=URL)
    parser.add_argument("--model", default="target")
    parser.add_argument("--rows", default="16,128")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--waves", type=int, default=3)
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
