"""What metrics, pairing actors, a scrape and an open fleet page cost a decoding request.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.watching PROMPTS.jsonl [WAVES]

All arms use the same processes. For `unwatched`, every replica's `Metrics` is made to do nothing
and the pairing actors are suspended. The others have Ray's exporter scraped as often as
deploy/monitoring asks. `remote` makes the page's requests, as a browser on another machine would,
and `local` has a real Chromium on the page, on the fleet's own cores.
"""

import asyncio
import contextlib
import itertools
import json
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import psutil
from playwright.async_api import Browser, async_playwright

from benchmarks.driver import TARGET, URL, Driver, decode_speed
from spectre_ray.deployments.local_ray import local_ray_environment
from spectre_ray.tools.completions import Completion, decode_work
from spectre_ray.tools.measurement import rotated, speed_up_interval, spell
from spectre_ray.tools.prompts import Prompt, load_dataset

ARMS, TOKENS = ["unwatched", "remote", "local"], 48
SCRAPE_PERIOD_S, POLL_PERIOD_S, MODELS_PERIOD_S = 30, 4, 32
EXPORTERS = Path("/tmp/ray/prom_metrics_service_discovery.json")
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def switch_metrics(on: bool) -> None:
    import ray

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
async def watched(browser: Browser | None, delay_s: float) -> AsyncIterator[None]:
    """`delay_s` varies where in the page's period a request begins."""
    if browser is None:
        yield
        return
    async with await browser.new_page() as page:
        await page.goto(f"{URL}/fleet")
        await page.wait_for_selector(".edge")
        await asyncio.sleep(delay_s)
        yield


async def poll(driver: Driver, arm: str, ticks: Iterator[int]) -> None:
    """`ticks` counts the arm's seconds over all its requests, which are shorter than a period."""
    targets = json.loads(EXPORTERS.read_text())[0]["targets"]  # noqa: ASYNC240
    while arm != "unwatched":
        await asyncio.sleep(0.25)
        second = next(ticks) / 4
        for target in targets * (second % SCRAPE_PERIOD_S == 0):
            await driver.server.http.get(f"http://{target}/metrics")
        if second % MODELS_PERIOD_S == 0:
            await driver.server.call("/fleet/status")
        elif second % POLL_PERIOD_S == 0 and arm == "remote":
            await driver.server.call("/fleet/status?models=false")


def others_cpu_s(engines: set[int]) -> dict[str, float]:
    spent = {"browser": 0.0, "fleet": 0.0}
    for process in psutil.process_iter(["name", "cpu_times"]):
        name = process.info["name"]
        is_fleet = name.startswith(("ray", "gcs", "python", "spectre"))
        if process.pid not in engines and (is_fleet or "chrom" in name):
            spent["fleet" if is_fleet else "browser"] += sum(process.info["cpu_times"][:2])
    return spent


async def main(prompts: list[Prompt], waves: int) -> None:
    driver = Driver()
    await driver.set_policy(TARGET, "ordinary")  # whose rounds are the same every time
    engines = {replica["pid"] for replica in (await driver.status())["replicas"]}
    replies: dict[str, list[Completion]] = {arm: [] for arm in ARMS}
    spent = {arm: {"browser": 0.0, "fleet": 0.0, "wall": 0.0} for arm in ARMS}
    ticks = {arm: itertools.count(1) for arm in ARMS}
    async with async_playwright() as playwright:
        path = shutil.which("chromium")
        chromium = await playwright.chromium.launch(executable_path=path, args=[OFFLINE])
        for index in range(waves):
            prompt = prompts[index % len(prompts)]
            await driver.ask(TARGET, prompt, 2, cache_salt="")  # so that every arm skips prefill
            for arm in rotated(ARMS, index):
                browser = chromium if arm == "local" else None
                async with (
                    unwatched() if arm == "unwatched" else watched(browser, index % POLL_PERIOD_S)
                ):
                    await asyncio.sleep(0.7)  # for a page to have opened or closed
                    before, started = others_cpu_s(engines), time.monotonic()
                    polling = asyncio.create_task(poll(driver, arm, ticks[arm]))
                    replies[arm].append(await driver.ask(TARGET, prompt, TOKENS, cache_salt=""))
                    polling.cancel()
                    spent[arm]["wall"] += time.monotonic() - started
                    for key, after in others_cpu_s(engines).items():
                        spent[arm][key] += max(0, after - before[key])
    await driver.set_policy(TARGET, None)

    work = {arm: [decode_work([reply]) for reply in replies[arm]] for arm in ARMS}
    for arm in ARMS:
        fleet, page = (spent[arm][key] / spent[arm]["wall"] for key in ("fleet", "browser"))
        speed, interval = decode_speed(replies[arm]), speed_up_interval(work[ARMS[0]], work[arm])
        ratio = speed / decode_speed(replies[ARMS[0]])
        print(
            f"{arm}: {speed:.2f} tokens/s, {ratio:.3f} {spell(interval, '.3f')}; "
            f"of a core, beside the engines: the fleet {fleet:.3f}, the browser {page:.3f}"
        )


if __name__ == "__main__":
    waves = int(sys.argv[2]) if sys.argv[2:] else 20
    with local_ray_environment():
        import ray  # only now, or it would not look on loopback

        ray.init("auto", log_to_driver=False)
        asyncio.run(main(load_dataset(Path(sys.argv[1])), waves))
