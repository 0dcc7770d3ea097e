"""The HTTP layer, over a scripted fleet."""

import asyncio
import contextlib
import json

import pytest
from fastapi.testclient import TestClient

from spectre_ray.api.access import Keys
from spectre_ray.api.admission import Occupancy
from spectre_ray.api.app import create_app
from spectre_ray.api.backend import Listing, ReplicaLostError
from spectre_ray.api.choices import run_choices, until_admitted
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job, Taken
from spectre_ray.engine.request import Output, Usage

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
COMPLETION = {"model": "m", "prompt": "Hi"}
TOOL = {"type": "function", "function": {"name": "add"}}
COUNTS = {"drafted": 1, "accepted": 2, "rounds": 3, "copied": 4, "copied_accepted": 5}  # a token
LOST, FULL = ReplicaLostError("gone"), ApiError(429, "full")


class Script:
    """Answers "abc", a token at a time. Each fault, (tokens before it, error), ends an attempt."""

    def __init__(self, *faults):
        self.jobs, self._faults = [], list(faults)

    async def models(self, unless_known=None):
        return {"m": Listing("m", True)}

    async def attempt(self, model, job):
        self.jobs.append(job)
        count, error = self._faults.pop(0) if self._faults else (3, None)
        if count is not None:
            usage = Usage(2, completion_tokens=len(job.resume))
            yield Taken("", [], "", usage, replica=str(len(self.jobs)))
            for index in range(len(job.resume), 3)[:count]:
                counts = {name: n * (index + 1 - len(job.resume)) for name, n in COUNTS.items()}
                usage = Usage(2, completion_tokens=index + 1, **counts)
                yield Output("", [index], "abc"[index], usage, "length" if index == 2 else None)
        if error:
            raise error

    async def query(self, model, question, *arguments):
        return {}

    async def status(self, with_models):
        return {}

    async def change(self, action, subject, policy):
        return {}


def serve(script=None, keys=None, cors=(), resume_timeout_s=30):
    app = create_app(script or Script(), resume_timeout_s, keys or Keys(), cors)
    return TestClient(app, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize("content", ["ab", [{"type": "text", "text": t} for t in "ab"]])
def test_a_prediction_reaches_the_replica_and_its_counts_outlive_one(monkeypatch, content):
    monkeypatch.setitem(COUNTS, "predicted", 3)
    monkeypatch.setitem(COUNTS, "predicted_accepted", 1)
    client = serve(script := Script((1, LOST)))
    body = CHAT | {"prediction": {"type": "content", "content": content}}

    usage = client.post("/v1/chat/completions", json=body).json()["usage"]

    assert [job.prediction for job in script.jobs] == ["ab", "ab"]
    assert usage["completion_tokens_details"] == {
        "reasoning_tokens": 0,
        "accepted_prediction_tokens": 3,
        "rejected_prediction_tokens": 6,
    }


@pytest.mark.parametrize(
    "prediction", ["ab", {"type": "content"}, {"type": "file", "content": "a"}]
)
def test_a_prediction_of_another_shape_is_refused_by_name(prediction):
    response = serve().post("/v1/chat/completions", json=CHAT | {"prediction": prediction})

    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("prediction")


def test_a_long_prediction_for_many_choices_is_refused():
    body = CHAT | {"n": 128, "prediction": {"content": "a" * 40_000}}

    assert serve().post("/v1/chat/completions", json=body).json()["error"]["param"] == "prediction"


def test_the_fleet_page_needs_no_key_and_its_data_does():
    client = serve(keys=Keys(["key"]))
    page = client.get("/fleet")
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert "text/javascript" in client.get("/fleet/page/main.js").headers["Content-Type"]
    for path in ("/fleet/status", "/fleet/page/%2e%2e/app.py", "/fleet/page/other.js"):
        assert client.get(path).status_code == 401


def events(response):
    *data, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(each) for each in data]


def test_a_lost_job_resumes_from_its_tokens_with_the_same_seed():
    script = Script((1, LOST), (None, FULL), (1, LOST))
    answer = serve(script).post("/v1/completions", json=COMPLETION).json()
    assert (answer["choices"][0]["text"], answer["speculation"]["drafted"]) == ("abc", 3)
    assert [job.resume for job in script.jobs] == [[], [0], [0], [0, 1]]
    assert len({job.sampling["seed"] for job in script.jobs}) == 1


def test_copies_are_reported_apart_and_summed_over_resumes_and_choices():
    answer = serve(Script((1, LOST))).post("/v1/completions", json=COMPLETION | {"n": 2}).json()
    assert answer["speculation"] == {name: 6 * count for name, count in COUNTS.items()}


def test_past_the_deadline_a_stream_ends_with_an_error_event():
    client = serve(Script((1, LOST)), resume_timeout_s=0)
    first, last = events(client.post("/v1/completions", json=COMPLETION | {"stream": True}))
    assert first["choices"][0]["text"] == "a"
    assert last["error"]["code"] == "replica_unavailable"


def test_only_a_requests_first_choice_can_be_refused_for_a_full_queue():
    body = COMPLETION | {"prompt": ["x", "y"], "n": 20, "stream": True}
    refused = serve(Script((None, FULL))).post("/v1/completions", json=body)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")

    body |= {"stream_options": {"include_usage": True}}
    *chunks, last = events(
        serve(Script((3, None), (None, FULL))).post("/v1/completions", json=body)
    )
    finished = [c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]]
    assert sorted(finished) == list(range(40))
    assert {chunk["object"] for chunk in [*chunks, last]} == {"text_completion"}
    assert last["choices"] == []
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (4, 120)


def test_a_job_is_marked_as_admitted_once_its_request_is_under_way():
    script = Script((1, LOST))
    serve(script).post("/v1/completions", json=COMPLETION | {"n": 2})
    assert [job.is_admitted for job in script.jobs] == [False, True, True]


def test_a_stream_starts_while_its_other_choices_wait_for_room():
    jobs = [Job("Hi", 3, {})] * 2

    async def run(job):
        if job.is_admitted:
            await asyncio.Event().wait()
        async for output in Script().attempt("m", job):
            yield output

    async def first_arrivals():
        return await asyncio.wait_for(until_admitted(jobs, run_choices(jobs, run)), 30)

    assert [index for index, _ in asyncio.run(first_arrivals())] == [0]


def test_a_client_that_hangs_up_in_mid_body_is_no_failure_of_the_gateway():
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    sent = []

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    asyncio.run(serve().app(scope | {"headers": [(b"host", b"127.0.0.1")]}, receive, send))
    assert sent[0]["status"] == 499


def test_nulls_and_unknown_fields_are_as_if_absent():
    script, fields = Script(), ["n", "stop", "temperature", "tools", "tool_choice", "logprobs"]
    fields += ["stream", "stream_options", "response_format", "logit_bias", "max_tokens", "audio"]
    for extra in ({}, dict.fromkeys(fields) | {"user": "u", "novelty": 1}):
        serve(script).post(
            "/v1/chat/completions", json=CHAT | {"seed": 1} | extra
        ).raise_for_status()
    assert script.jobs[0] == script.jobs[1]


def test_text_parts_are_the_same_as_the_joined_string():
    script, parts = Script(), [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    for body in (CHAT, CHAT | {"messages": [{"role": "user", "content": parts}]}):
        serve(script).post("/v1/chat/completions", json=body)
    assert script.jobs[0].prompt == script.jobs[1].prompt


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}
    }


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"n": 129}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": ""}, "stop[0]"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "response_format"),
        (schema(nested(70)), "response_format.json_schema.schema"),
        (schema({"description": "x" * 200_000}), "response_format.json_schema.schema"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(fields, param):
    script = Script()
    response = serve(script).post("/v1/chat/completions", json=CHAT | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (
        400,
        param,
        "invalid_request_error",
    )
    assert script.jobs == []


def test_a_word_in_place_of_an_object_is_told_so():
    body = CHAT | {"response_format": "json_object"}
    error = serve(Script()).post("/v1/chat/completions", json=body).json()["error"]
    assert error["message"] == "response_format: Input should be a JSON object"


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"model": "m", "prompt": "\\ud800"}', 400),
        (b'{"model": "m", "prompt": "x", "temperature": NaN}', 400),
        (b'{"model": "m", "prompt": [1, "x"]}', 400),
        (b"[" * 100_000, 400),
        (b" " * (5 << 20), 413),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused_in_openais_shape(content, status):
    headers = {"Content-Type": "application/json"}
    response = serve().post("/v1/completions", content=content, headers=headers)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_a_form_post_cannot_change_the_fleet():
    response = serve().post("/fleet/pause", content=b"{}", headers={"Content-Type": "text/plain"})
    assert response.status_code == 400


@pytest.mark.parametrize(
    ("keys", "key", "reading", "changing"),
    [
        (Keys(), None, 200, 200),
        (Keys(["u"], ["a"]), None, 401, 401),
        (Keys(["u"], ["a"]), "wrong", 401, 401),
        (Keys(["u"], ["a"]), "u", 200, 403),
        (Keys(["u"], ["a"]), "a", 200, 200),
        (Keys(["u"]), "u", 200, 403),
        (Keys([], ["a"]), None, 200, 401),
    ],
)
def test_keys_guard_all_but_health(keys, key, reading, changing):
    client = serve(keys=keys)
    client.headers.update({"Authorization": f"Bearer {key}"} if key else {})
    for path in ("/v1/models", "/fleet/status", "/openapi.json"):
        assert client.get(path).status_code == reading
    assert client.post("/v1/completions", json=COMPLETION).status_code == reading
    assert client.post("/fleet/pause", json={}).status_code == changing
    for path in ("/health", "/health/live", "/health/m"):
        assert client.get(path).status_code == 200


@pytest.mark.parametrize(("given", "policy"), [("Hybrid", "hybrid"), (None, None)])
def test_a_policy_is_read_in_any_case_as_in_the_config(given, policy):
    class Echo(Script):
        async def change(self, action, subject, policy):
            return {"policy": policy}

    response = serve(Echo()).post("/fleet/policy", json={"model": "m", "policy": given})
    assert response.json() == {"policy": policy}


def test_cors_is_only_for_the_origins_listed():
    def allowed(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return client.options("/v1/completions", headers=headers).headers.get(
            "Access-Control-Allow-Origin"
        )

    client = serve(keys=Keys(["u"]), cors=["https://app.example"])
    assert allowed(client, "https://app.example") == "https://app.example"
    assert allowed(client, "https://other.example") is None
    assert allowed(serve(), "https://app.example") is None


@pytest.mark.parametrize(("held", "rooms"), [(True, [True, False]), (False, [True, True])])
def test_further_choices_leave_room_for_new_requests_and_are_not_starved_by_them(held, rooms):
    occupancy, jobs = Occupancy(), [Job("Hi", 1, {}, is_admitted=each) for each in (False, True)]
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(occupancy.holding(jobs[held]))
        assert [occupancy.has_room(job, 8) for job in jobs] == rooms
        assert not any(occupancy.has_room(job, 6) for job in jobs)
    assert all(occupancy.has_room(job, 1) for job in jobs)
