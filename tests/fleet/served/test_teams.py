"""Named keys on a running fleet: rotation, a flood, and the trail that a request leaves."""

import contextlib
import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.fleet.served import BATCH, DRAFTER, LARGE, SEARCH, TARGET
from tests.support.real_fleet import eventually

pytestmark = pytest.mark.fleet

NEW = "search-next-0123456789"


def ask(fleet, secret, **fields):
    body = {"model": TARGET, "prompt": "Hi", "max_tokens": 30, "ignore_eos": True} | fields
    return fleet.http.post("/v1/completions", json=body, headers=bearer(secret))


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def lines_with(fleet, text):
    files = (fleet.logs / "serve").glob("requests_*")
    return [json.loads(ln) for file in files for ln in file.read_text().splitlines() if text in ln]


@contextlib.contextmanager
def repeating(request, users):
    """Yields the count of statuses so far."""
    statuses, stop = Counter(), threading.Event()

    def user():
        while not stop.wait(0.02):
            statuses[request().status_code] += 1

    with ThreadPoolExecutor(users) as pool:
        futures = [pool.submit(user) for _ in range(users)]
        try:
            yield statuses
        finally:
            stop.set()
    for future in futures:
        future.result()


def test_a_key_is_rotated_with_no_failed_request_and_keeps_its_cache(fleet, keys_file):
    def status(secret):
        return fleet.http.get("/v1/models", headers=bearer(secret)).status_code

    def cached(secret):
        usage = ask(fleet, secret, model=LARGE, prompt="z" * 70, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    original, in_use = keys_file.read_text(), [SEARCH]
    assert cached(SEARCH) == 0
    with repeating(lambda: ask(fleet, in_use[-1], stream=True), 2) as statuses:
        keys_file.write_text(original[: original.index(SEARCH) + 17])
        logs = list(fleet.logs.glob("worker-*.err"))
        eventually(lambda: any(b"keys stay as they were" in log.read_bytes() for log in logs))
        assert (status(SEARCH), status(SEARCH[:17]), status(BATCH)) == (200, 401, 200)

        keys_file.write_text(original.replace(SEARCH, f"{SEARCH}, {NEW}"))
        eventually(lambda: status(NEW) == 200)
        in_use.append(NEW)
        before = statuses.total()
        eventually(lambda: statuses.total() > before + 4)
        keys_file.write_text(original.replace(SEARCH, NEW))
        eventually(lambda: status(SEARCH) == 401)
    assert statuses.keys() == {200}
    assert (cached(NEW), cached(BATCH)) == (64, 0)

    keys_file.write_text(original)
    eventually(lambda: status(SEARCH) == 200)


def test_a_flood_refuses_only_its_sender(fleet):
    with repeating(lambda: ask(fleet, BATCH, max_tokens=60, speculation=False), 10) as flood:
        eventually(lambda: flood[429])
        assert [ask(fleet, SEARCH, max_tokens=2).status_code for _ in range(5)] == [200] * 5
    assert flood.keys() == {200, 429}


def test_a_requests_id_leads_to_where_its_time_went_and_its_tokens_are_counted(fleet):
    response = ask(fleet, SEARCH, max_tokens=100)
    (line,) = eventually(lambda: lines_with(fleet, response.headers["X-Request-ID"]))

    assert (line["key"], line["model"], line["status"]) == ("search", TARGET, 200)
    assert line["response_id"] == response.json()["id"]
    assert line["replicas"] == [fleet.replica(TARGET)["id"]]
    assert line["drafters"] == [fleet.replica(DRAFTER)["id"]]
    assert line["accepted"] == response.json()["speculation"]["accepted"] > 0
    phases = [line[f"{phase}_s"] for phase in ("dispatch", "queue", "prefill", "decode")]
    assert sum(phases) == pytest.approx(line["total_s"], abs=0.001)

    def exported():
        text = httpx.get(re.search(r"Metrics: +(\S+)", fleet.output)[1]).text
        pattern = r'spectre_key_tokens_total\{.*key="search",kind="completion".*\} (\S+)'
        return sum(map(float, re.findall(pattern, text)))

    logged = sum(each.get("completion_tokens", 0) for each in lines_with(fleet, '"key":"search"'))
    eventually(lambda: exported() == logged, 30)


def test_a_stream_that_is_left_says_so(fleet):
    body = {"model": TARGET, "prompt": "Hi", "max_tokens": 1500, "stream": True}
    headers = bearer(BATCH) | {"X-Request-ID": "left-early"}
    with fleet.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        next(response.iter_lines())
    (line,) = eventually(lambda: lines_with(fleet, "left-early"))
    assert (line["key"], line["status"]) == ("batch", 499)
