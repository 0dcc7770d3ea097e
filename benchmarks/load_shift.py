"""How long two drafters take to follow the load from one target to the other.

Serve benchmarks/two_heads.yaml, then: python -m benchmarks.load_shift
"""

import asyncio
import time

from benchmarks.driver import Driver, drafters
from spectre_ray.tools.prompts import Prompt

PROMPT = Prompt("story", [{"role": "user", "content": "Explain how a lighthouse works."}])


async def user(driver: Driver, model: str) -> None:
    while True:
        await driver.ask(model, PROMPT, 128)


async def hold_load(driver: Driver, model: str) -> float:
    """Puts four users on `model`. Returns how long it took to get both drafters."""
    started, users = (
        time.perf_counter(),
        [asyncio.create_task(user(driver, model)) for _ in range(4)],
    )
    await driver.until(lambda status: len(drafters(status, model)) == 2)
    followed_s = time.perf_counter() - started
    await asyncio.sleep(5)  # so that the next shift starts from a settled load
    for task in users:
        task.cancel()
    return followed_s


async def main() -> None:
    driver = Driver()
    await hold_load(driver, "head-a")
    for model in ("head-b", "head-a") * 3:
        print(f"Both drafters were with {model} after {await hold_load(driver, model):.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
