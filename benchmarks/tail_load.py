"""What a tail's own users cost its target, and what lending costs them.

Serve serve_configs/overlap.yaml, then: python -m benchmarks.tail_load PROMPTS.jsonl
"""

import asyncio
import random
import statistics
import sys
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

from benchmarks.driver import TAIL, TARGET, Driver, decode_speed, drafters
from spectre_ray.tools.completions import Completion, decode_work, token_gaps
from spectre_ray.tools.measurement import rotated, speed_up_interval, spell
from spectre_ray.tools.prompts import Prompt, load_dataset

TARGET_TOKENS, OWN_TOKENS = 40, 48
SWEEPS = [((0.0, 0.2), 8), ((0.5, 1.0), 4)]  # shares of capacity, and prompts for each


async def capacity(driver: Driver, prompts: list[Prompt]) -> float:
    """Requests a second that the tail finishes in batches of twelve, with nothing else running."""
    started = time.perf_counter()
    for _ in range(3):
        batch = [prompt for prompt, _ in zip(cycle(prompts), range(12), strict=False)]
        await asyncio.gather(*(driver.ask(TAIL, p, OWN_TOKENS, ignore_eos=True) for p in batch))
    return 36 / (time.perf_counter() - started)


async def trial(
    driver: Driver, prompts: list[Prompt], index: int, rate: float, speculation: bool
) -> tuple[Completion, list[Completion]]:
    """One target request beside Poisson arrivals at the tail, the same ones for both arms."""
    chance, own = random.Random(index), list[asyncio.Task[Completion]]()

    async def arrive() -> None:
        while rate:
            await asyncio.sleep(chance.expovariate(rate))
            ask = driver.ask(TAIL, chance.choice(prompts), OWN_TOKENS, ignore_eos=True)
            own.append(asyncio.create_task(ask))

    await driver.until(lambda status: drafters(status, TARGET))
    arrivals = asyncio.create_task(arrive())
    reply = await driver.ask(TARGET, prompts[index], TARGET_TOKENS, speculation=speculation)
    arrivals.cancel()
    return reply, list(await asyncio.gather(*own))


async def main(prompts: list[Prompt]) -> None:
    driver = Driver()
    full = await capacity(driver, prompts)
    print(f"The tail's capacity is {full:.2f} requests/s")
    head: dict[tuple[float, bool], list[Completion]] = defaultdict(list)
    tail: dict[tuple[float, bool], list[Completion]] = defaultdict(list)
    totals: dict[float, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for loads, count in SWEEPS:
        arms = [(load, speculation) for load in loads for speculation in (False, True)]
        for index in range(min(count, len(prompts))):
            for load, speculation in rotated(arms, index):
                before = (await driver.replica(TARGET))["totals"]
                reply, own = await trial(driver, prompts, index, load * full, speculation)
                await driver.until(lambda status: not any(r["running"] for r in status["replicas"]))
                for key, total in (await driver.replica(TARGET))["totals"].items():
                    totals[load][key] += total - before[key]
                head[load, speculation].append(reply)
                tail[load, speculation] += own
        for load in loads:
            plain, fast = head[load, False], head[load, True]
            assert [reply.text for reply in plain] == [reply.text for reply in fast]
            gain = decode_speed(fast) / decode_speed(plain)
            same = slice(len(plain))
            unloaded = decode_speed(head[0, True][same]) / decode_speed(head[0, False][same])
            work = [[(r.decode_tokens, r.decode_s) for r in arm] for arm in (plain, fast)]
            interval = spell(speed_up_interval(work[0], work[1]), ".2f")
            print(
                f"load {load:.0%}: plain {decode_speed(plain):.2f} tokens/s, speed-up {gain:.2f} "
                f"{interval}, {gain / unloaded:.0%} of the unloaded one"
            )
            if (spent := totals[load])["rounds"]:
                passes, seconds = sum(len(r.chunks) - 1 for r in fast), decode_work(fast)[1]
                print(
                    f"  T_T {1e3 * spent['pass_s'] / spent['rounds']:.0f} ms, "
                    f"T_D {1e3 * spent['draft_s'] / spent['draft_steps']:.1f} ms, "
                    f"a round {1e3 * seconds / passes:.0f} ms; {spent['rounds']:.0f} of about "
                    f"{passes} rounds had a drafter"
                )
            for speculation, name in ((False, "unlent"), (True, "lent")):
                if own := tail[load, speculation]:
                    gaps = [gap for reply in own for gap in token_gaps(reply.chunks)]
                    print(
                        f"  {len(own)} own requests, {name}: inter-token median "
                        f"{statistics.median(gaps) * 1e3:.1f} ms, "
                        f"longest {max(gaps) * 1e3:.0f} ms; "
                        f"longest to first token {max(r.ttft_s or 0 for r in own):.2f} s"
                    )


if __name__ == "__main__":
    asyncio.run(main(load_dataset(Path(sys.argv[1]))))
