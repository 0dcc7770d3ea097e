"""What a drafter's own users and its target cost each other, on emulated replicas.

Serve serve_configs/emulated.yaml, and then: python -m benchmarks.busy_tail

Each wave has three arms in a rotating order: the target's requests alone, the same beside Poisson
arrivals at its drafter, and both with the drafter cordoned. Nothing is streamed.
"""

import argparse
import asyncio
import random
import time
from collections import defaultdict

import aiohttp

from benchmarks.driver import URL, Driver, drafters
from spectre_ray.tools.measurement import TimedTokens, rotated, speed_up_interval, spell

ARMS = ["alone", "lent", "unlent"]


async def complete(http: aiohttp.ClientSession, model: str, seed: int, tokens: int) -> float:
    body = {"model": model, "prompt": list(range(1000, 1032)), "max_tokens": tokens, "seed": seed}
    started = time.monotonic()
    async with http.post("/v1/completions", json=body) as response:
        await response.read()
    return time.monotonic() - started


async def run_arm(
    http: aiohttp.ClientSession, arm: str, wave: int, options: argparse.Namespace
) -> tuple[TimedTokens, TimedTokens]:
    """The target's tokens and a request's mean seconds, and the sums for the drafter's users."""
    chance, own = random.Random(wave), list[asyncio.Task[float]]()

    async def arrive() -> None:
        while arm != "alone":
            await asyncio.sleep(chance.expovariate(options.rate))
            own.append(asyncio.create_task(complete(http, "drafter", len(own), options.own_tokens)))

    arrivals, rows = asyncio.create_task(arrive()), options.rows
    await asyncio.sleep(2)
    tokens = options.tokens // 3 if arm == "unlent" else options.tokens
    asked = (complete(http, "target", wave * rows + row, tokens) for row in range(rows))
    seconds = await asyncio.gather(*asked)
    arrivals.cancel()
    own_s = await asyncio.gather(*own)
    return (rows * tokens, sum(seconds) / rows), (len(own) * options.own_tokens, sum(own_s))


def ratio(base: list[TimedTokens], other: list[TimedTokens]) -> str:
    speeds = [sum(tokens for tokens, _ in arm) / sum(s for _, s in arm) for arm in (base, other)]
    interval = spell(speed_up_interval(base, other), ".3f")
    return (
        f"{speeds[1]:.0f} against {speeds[0]:.0f} tokens/s: {speeds[1] / speeds[0]:.3f} {interval}"
    )


async def main(options: argparse.Namespace) -> None:
    driver, target, own = Driver(), defaultdict(list), defaultdict(list)
    drafter = {"replica": (await driver.replica("drafter"))["id"]}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(URL, connector=connector, raise_for_status=True) as http:
        for wave in range(options.waves):
            for arm in rotated(ARMS, wave):
                await driver.until(lambda status: drafters(status, "target"))
                if arm == "unlent":
                    await http.post("/fleet/cordon", json=drafter)
                work = await run_arm(http, arm, wave, options)
                await http.post("/fleet/uncordon", json=drafter)
                target[arm].append(work[0])
                own[arm].append(work[1])
    print(f"Emulated target, beside its drafter's users: {ratio(target['alone'], target['lent'])}")
    print(f"Each of those users, lent: {ratio(own['unlent'], own['lent'])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=8)
    parser.add_argument("--own-tokens", type=int, default=500)
    parser.add_argument("--waves", type=int, default=4)
    asyncio.run(main(parser.parse_args()))
