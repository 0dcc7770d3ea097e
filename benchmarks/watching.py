"""What metrics, pairing actors, a scrape and an open fleet page cost a decoding request.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.watching PROMPTS.jsonl [PAIRS]

Both arms use the same processes. For the unwatched one, every replica's `Metrics` is made to do
nothing and the pairing actors are suspended. The watched one has a real Chromium on the page, on
these same cores, and a scrape of Ray's exporter as often as deploy/monitoring asks for one.
"""

import asyncio
import contextlib
import json
import shutil
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil
import ray
from playwright.async_api import Browser, async_playwright

from benchmarks.driver import TARGET, URL, Driver, decode_speed
from spectre_ray.bench.dataset import load_dataset
from spectre_ray.bench.prompts import Prompt
from spectre_ray.bench.stats import decode_work, speed_up_interval
from spectre_ray.bench.stream import Reply
from spectre_ray.bench.waves import rotated

TOKENS, SCRAPE_PERIOD_S = 48, 15
EXPORTERS = Path("/tmp/ray/prom_metrics_service_discovery.json")
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def switch_metrics(on: bool) -> None:
    def switch(replica: Any) -> None:
        wrapper = replica._replica_impl._user_callable_wrapper
        overrides = vars(wrapper.user_callable._metrics)
        overrides |= {"record": lambda status: None, "timed": lambda outputs, *_: outputs}
        if on:
            del overrides["record"], overrides["timed"]

    named = [a for a in ray.util.list_named_actors(all_namespaces=True) if "model:" in a["name"]]
    ray.get([ray.get_actor(**actor).__ray_call__.remote(switch) for actor in named])


@contextlib.asynccontextmanager
async def unwatched() -> AsyncIterator[None]:
    actors = [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith("ray::Pairing")]
    assert actors, "there is no pairing actor"
    switch_metrics(on=False)
    for actor in actors:
        actor.suspend()
    try:
        yield
    finally:
        for actor in actors:
            actor.resume()
        switch_metrics(on=True)


@contextlib.asynccontextmanager
async def watched(driver: Driver, browser: Browser, scraped: list[float]) -> AsyncIterator[None]:
    async def scrape() -> None:
        """`scraped` holds the watched time so far, so that the period spans the arms."""
        targets = json.loads(EXPORTERS.read_text())[0]["targets"]  # noqa: ASYNC240
        while True:
            await asyncio.sleep(1)
            scraped[0] += 1
            for target in targets * (scraped[0] % SCRAPE_PERIOD_S == 0):
                await driver.server.http.get(f"http://{target}/metrics")

    page = await browser.new_page()
    await page.goto(f"{URL}/fleet")
    await page.wait_for_selector(".edge")
    scraping = asyncio.create_task(scrape())
    yield
    scraping.cancel()
    await page.close()


def others_cpu_s(engines: set[int]) -> dict[str, float]:
    spent = {"browser": 0.0, "fleet": 0.0}
    for process in psutil.process_iter(["name", "cpu_times"]):
        name = process.info["name"]
        is_fleet = name.startswith(("ray", "gcs", "python", "spectre"))
        if process.pid not in engines and (is_fleet or "chrom" in name):
            spent["fleet" if is_fleet else "browser"] += sum(process.info["cpu_times"][:2])
    return spent


async def main(prompts: list[Prompt], pairs: int) -> None:
    driver, scraped = Driver(), [0.0]
    ray.init("auto", log_to_driver=False)
    await driver.set_policy(TARGET, "ordinary")  # whose rounds are the same every time
    engines = {replica["pid"] for replica in (await driver.status())["replicas"]}
    replies: dict[bool, list[Reply]] = {False: [], True: []}
    spent = {arm: {"browser": 0.0, "fleet": 0.0, "wall": 0.0} for arm in replies}
    async with async_playwright() as playwright:
        path = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=path, args=[OFFLINE])
        for index in range(pairs):
            prompt = prompts[index % len(prompts)]
            await driver.ask(TARGET, prompt, 2, cache_salt="")  # so that both arms skip prefill
            for arm in rotated([False, True], index):
                async with watched(driver, browser, scraped) if arm else unwatched():
                    await asyncio.sleep(1)  # for the page to have opened or closed
                    before, started = others_cpu_s(engines), time.monotonic()
                    replies[arm].append(await driver.ask(TARGET, prompt, TOKENS, cache_salt=""))
                    spent[arm]["wall"] += time.monotonic() - started
                    for key, after in others_cpu_s(engines).items():
                        spent[arm][key] += max(0, after - before[key])
    await driver.set_policy(TARGET, None)

    for arm, name in ((False, "unwatched"), (True, "watched")):
        fleet, chromium = (spent[arm][key] / spent[arm]["wall"] for key in ("fleet", "browser"))
        print(
            f"{name}: {decode_speed(replies[arm]):.2f} tokens/s; beside the engines, "
            f"the fleet uses {fleet:.3f} of a core and the browser {chromium:.3f}"
        )
    work = [[decode_work([reply]) for reply in replies[arm]] for arm in (False, True)]
    ratio = decode_speed(replies[True]) / decode_speed(replies[False])
    interval = speed_up_interval(work[0], work[1], seed=0)
    print(f"watched over unwatched: {ratio:.3f}, 95% interval {interval}")


if __name__ == "__main__":
    asyncio.run(main(load_dataset(Path(sys.argv[1])), int(sys.argv[2]) if sys.argv[2:] else 30))
