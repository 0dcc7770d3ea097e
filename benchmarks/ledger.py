"""The ledger's saving, against the measured difference from the same requests without speculation.

Serve a fleet with no other traffic and one replica of the model, then: python -m benchmarks.ledger
"""

import argparse
import asyncio
import time
from collections.abc import Iterator

from benchmarks.driver import TARGET, URL, Driver, drafters
from spectre_ray.tools.prompts import Prompt

TOPICS = ["a lighthouse", "a vaccine", "a compiler", "a heat pump", "a glacier", "a bank", "a lock"]
REPORTED_WITHIN_S = 2.0


async def ledger(driver: Driver, model: str) -> tuple[float, float]:
    """The target's seconds saved so far, and its drafters' spent."""
    await asyncio.sleep(REPORTED_WITHIN_S)
    lines = (await driver.status())["savings"]["week"]["lines"]
    ours = [line for line in lines if line["model"] == model]
    return sum(line["saved_s"] for line in ours), sum(line["drafter_s"] for line in ours)


async def run_s(driver: Driver, flags: argparse.Namespace, users: int, speculation: bool) -> float:
    async def user(numbers: Iterator[int]) -> None:
        for number in numbers:
            text = f"{number}. Explain in detail how {TOPICS[number % len(TOPICS)]} works."
            prompt = Prompt(str(number), [{"role": "user", "content": text}])
            await driver.ask(
                flags.model, prompt, flags.tokens, speculation=speculation, ignore_eos=True
            )

    started, numbers = time.monotonic(), iter(range(users * flags.requests))
    await asyncio.gather(*(user(numbers) for _ in range(users)))
    return time.monotonic() - started


async def main(flags: argparse.Namespace) -> None:
    driver = Driver(flags.url)
    await driver.until(lambda status: drafters(status, flags.model))
    is_emulated = (await driver.replica(flags.model))["device"] == "emulated"
    print(f"{flags.model}, {'emulated' if is_emulated else 'measured'}; times in seconds\n")
    print("| Users | Off | On | Difference | Ledger's saving | Error | Drafter spent |")
    print("|---" * 7 + "|")
    await run_s(driver, flags, 1, speculation=True)  # a warm-up
    for users in flags.concurrency:
        # On goes first, or the plain run would tell the ledger the very thing that it estimates.
        before = await ledger(driver, flags.model)
        on_s = await run_s(driver, flags, users, speculation=True)
        after = await ledger(driver, flags.model)
        off_s = await run_s(driver, flags, users, speculation=False)
        saved_s, spent_s = after[0] - before[0], after[1] - before[1]
        print(
            f"| {users} | {off_s:.1f} | {on_s:.1f} | {off_s - on_s:.1f} | {saved_s:.1f} "
            f"| {saved_s / (off_s - on_s) - 1:+.0%} | {spent_s:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default=URL)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--requests", type=int, default=3, help="for each user")
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    asyncio.run(main(parser.parse_args()))
