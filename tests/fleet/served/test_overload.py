"""Overload harms only its sender, and never costs a replica."""

import asyncio
import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from tests.fleet.served import DRAFTER, TARGET
from tests.support.real_fleet import eventually

pytestmark = pytest.mark.fleet


@pytest.fixture(autouse=True)
def _no_process_is_replaced(fleet):
    processes = [*fleet.processes(":gateway"), *fleet.processes(":model:tail")]
    engines = [fleet.replica(model)["pid"] for model in (TARGET, DRAFTER)]
    yield
    eventually(fleet.is_idle)
    assert [process.is_running() for process in processes] == [True, True]
    assert [fleet.replica(model)["pid"] for model in (TARGET, DRAFTER)] == engines


@contextlib.contextmanager
def one_core(fleet):
    def pin(cores):
        for process in fleet.processes(""):
            with contextlib.suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    psutil.Process(thread.id).cpu_affinity(cores)

    cores = psutil.Process().cpu_affinity()
    pin(cores[:1])
    try:
        yield
    finally:
        pin(cores)


def test_a_burst_on_one_core_is_served_as_far_as_there_is_room(fleet):
    body = {"model": TARGET, "prompt": "Hi", "max_tokens": 12, "stream": True}

    async def ask(http):
        async with http.post(f"{fleet.url}/v1/completions", json=body) as response:
            text = await response.text()
            return response.status, '"length"' in text, "queue_full" in text

    async def burst():
        key, connector = {"Authorization": "Bearer first-key"}, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=key, connector=connector) as http:
            return await asyncio.gather(*(ask(http) for _ in range(500)))

    with one_core(fleet):
        outcomes = Counter(asyncio.run(burst()))

    assert outcomes.keys() == {(200, True, False), (429, False, True)}


def test_a_frozen_gateway_only_pauses_its_streams(fleet):
    ask = {"max_tokens": 1200, "speculation": False}
    streams = [fleet.events(TARGET, **ask) for _ in range(3)]
    openings = [next(events)["choices"][0]["text"] for events in streams]
    (gateway,) = fleet.processes(":gateway")
    gateway.suspend()
    try:
        time.sleep(14)  # longer than three health checks may take
    finally:
        gateway.resume()

    texts = {
        opening + "".join(choice["text"] for event in events for choice in event["choices"])
        for opening, events in zip(openings, streams, strict=True)
    }
    assert texts == {fleet.text(TARGET, max_tokens=1200)}


def test_requests_with_many_choices_leave_room_for_a_small_one(fleet):
    def held():
        replica = fleet.replica(DRAFTER)
        return replica["running"] + replica["waiting"]

    with ThreadPoolExecutor(7) as pool, contextlib.ExitStack() as stack:
        for _ in range(7):
            events = fleet.events(DRAFTER, n=128, max_tokens=1000, temperature=1)
            next(stack.enter_context(contextlib.closing(events)))
        eventually(lambda: held() >= 64)
        small = [pool.submit(fleet.complete, DRAFTER, max_tokens=2) for _ in range(7)]
        assert [each.result()["usage"]["completion_tokens"] for each in small] == [2] * 7
