"""The line that each request leaves."""

import asyncio
import logging

import pytest
from fastapi.testclient import TestClient
from msgspec import json

from spectre_ray.api.access import Keys
from spectre_ray.api.app import create_app
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job, Taken
from spectre_ray.api.request_log import Line, Trace
from spectre_ray.engine.request import Output, Service, Usage
from tests.api.test_named_keys import BODIES
from tests.api.test_routes import COMPLETION, FULL, LOST, Script

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def logged(route="/v1/completions", body=COMPLETION, faults=(), key="u-secret", **headers):
    lines = []
    app = create_app(Script(*faults), 30, Keys(["u-secret"], ["a-secret"]), (), lines.append)
    client = TestClient(app, raise_server_exceptions=False)
    client.get("/health")
    response = client.post(route, json=body, headers={"x-api-key": key} | headers)
    (line,) = lines
    return line, response


@pytest.mark.parametrize("route", list(BODIES)[:4])
def test_a_line_has_the_requests_ids_and_key_name_and_no_text_or_secret(route):
    body = BODIES[route] | {"model": "m"}
    line, response = logged(route, body, traceparent=TRACEPARENT, **{"x-request-id": "mine"})
    assert (line.request_id, line.response_id) == ("mine", response.json()["id"])
    assert (line.traceparent, line.key, line.model) == (TRACEPARENT, "users[0]", "m")
    assert (line.status, line.prompt_tokens, line.completion_tokens) == (200, 2, 3)
    assert not [text for text in (b'"abc', b"Hi", b"secret") if text in json.encode(line)]


def test_what_a_caller_writes_is_short_and_stays_in_its_field():
    line, _ = logged("/a%0Ab", traceparent="my diary", **{"x-request-id": '"}' * 500})
    assert (line.route, line.request_id, line.traceparent) == ("/a\nb", '"}' * 64, None)
    assert b"\n" not in json.encode(line)


def test_tokens_are_counted_as_in_usage_over_choices_and_a_lost_replica():
    body = COMPLETION | {"prompt": ["a", "b"], "n": 2}
    line, response = logged(body=body, faults=[(1, LOST)])
    usage = response.json()["usage"]
    assert (line.prompt_tokens, usage["prompt_tokens"]) == (4, 4)
    assert (line.completion_tokens, line.accepted) == (12, 24)
    assert (line.choices, line.resumes, len(line.replicas)) == (4, 1, 5)


@pytest.mark.parametrize(
    ("ask", "outcome"),
    [
        ({"key": "wrong"}, (401, "invalid_api_key", None, 0)),
        ({"body": COMPLETION | {"model": "x"}}, (404, "model_not_found", "users[0]", 0)),
        ({"body": {}}, (400, None, "users[0]", 0)),
        ({"faults": [(None, FULL)]}, (429, None, "users[0]", 0)),
        ({"faults": [(1, KeyError())]}, (500, None, "users[0]", 1)),
        ({"route": "/fleet/pause", "body": {}}, (403, None, "users[0]", 0)),
        (
            {"body": COMPLETION | {"stream": True}, "faults": [(2, ApiError(503, "", code="c"))]},
            (503, "c", "users[0]", 2),
        ),
    ],
)
def test_a_failure_has_its_status_even_within_a_stream(ask, outcome):
    line, _ = logged(**ask)
    assert (line.status, line.code, line.key, line.completion_tokens) == outcome


def test_a_change_says_which_key_made_it(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("spectre_ray"), "propagate", True)
    caplog.set_level(logging.INFO, "spectre_ray")
    line, _ = logged("/fleet/policy", {"model": "m", "policy": "off"}, key="a-secret")
    assert line.key == "admins[0]"
    assert line.change == {"action": "policy", "subject": "m", "policy": "off"}
    assert "admins[0] changed the fleet" in caplog.text


@pytest.mark.parametrize(
    ("read", "phases"),
    [(3, (200, 1, 3, 2, 14)), (2, (499, 1, 3, 2, 0)), (1, (499, 1, 0, None, None))],
    ids=["whole", "left in decode", "left in the queue"],
)
def test_the_phases_add_up_to_the_whole(read, phases):
    service = Service(queue_s=3, preemptions=1, drafters=("tail#1",))
    timeline = {
        1: Taken("", [], "", Usage(2)),
        6: Output("", [5], "a", Usage(2, drafted=4), service=service),
        20: Output("", [5], "a", Usage(2, drafted=4), "stop", service=service),
    }
    clock = [0]
    trace = Trace(Line(None, "/"), lambda: clock[0])

    async def arrivals():
        for clock[0], output in timeline.items():
            yield 0, output

    async def client():
        followed = trace.follow([Job("Hi", 2, {"choice": 0})], arrivals())
        for _ in range(read):
            await anext(followed)
        await followed.aclose()

    asyncio.run(client())
    line = trace.finish()
    assert (line.status, line.dispatch_s, line.queue_s, line.prefill_s, line.decode_s) == phases
    assert line.total_s == sum(filter(None, phases[1:]))
    assert (line.preemptions, line.drafters) == ((1, ("tail#1",)) if read > 1 else (0, ()))
