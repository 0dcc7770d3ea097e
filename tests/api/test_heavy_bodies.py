"""A body's cost is bounded by a count of its values, taken before it is parsed."""

import asyncio
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_ray.api import http, json_limits
from spectre_ray.api.json_limits import MAX_TOKEN_IDS, MAX_VALUES, count_values
from tests.api.test_routes import CHAT, COMPLETION, Script, serve

MILLION = 1_000_000
TEXT = st.text('\\",:[]{} aé\n', max_size=6)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def post(path, body, script=None):
    return serve(script).post(
        path,
        content=json.dumps(body, separators=(",", ":")),
        headers={"Content-Type": "application/json"},
    )


def values_in(value):
    children = value.values() if isinstance(value, dict) else value
    inner = children if isinstance(value, dict | list) else ()
    return [value, *(each for child in inner for each in values_in(child))]


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(arguments, times):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call] * times}


@given(JSON, st.sampled_from([None, 1]))
def test_values_are_counted_exactly_whatever_the_strings_hold(value, indent):
    text = json.dumps(value, indent=indent).replace("[]", "[ ]" if indent else "[]")
    values = values_in(value)
    allocated = sum(isinstance(each, str | list | dict) for each in values)
    assert count_values(text.encode()) == (len(values), allocated)


@pytest.mark.parametrize("tiny_value", [[], {}, ""], ids=repr)
@pytest.mark.parametrize("field", ["unknown", "prompt", "stop"])
def test_a_million_containers_or_strings_are_refused_unparsed(monkeypatch, field, tiny_value):
    monkeypatch.delattr(json_limits, "json")
    response = post("/v1/completions", COMPLETION | {field: [tiny_value] * MILLION})
    assert response.status_code == 413
    assert f"over {MAX_VALUES} JSON values" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [tool(f"f{index}", {"enum": [0] * 50_000}) for index in range(3)]},
        {"chat_template_kwargs": {"a": [None] * MAX_VALUES}},
        {"logit_bias": dict.fromkeys(range(MAX_VALUES), 1)},
        {"tokens": [0] * MAX_VALUES, "unknown": [0] * MAX_VALUES},
    ],
    ids=range(4),
)
def test_only_token_ids_have_the_larger_allowance(fields):
    assert post("/v1/chat/completions", CHAT | fields).status_code == 413


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
def test_the_limit_is_exact(extra, status):
    body = COMPLETION | {"unknown": [[]] * (MAX_VALUES - 4 + extra)}
    assert post("/v1/completions", body).status_code == status


@pytest.mark.parametrize(
    ("path", "field", "value", "status"),
    [
        ("/v1/completions", "prompt", lambda: [1] * MAX_TOKEN_IDS, 200),
        ("/v1/completions", "prompt", lambda: [[1] * (MAX_TOKEN_IDS // 4)] * 4, 200),
        ("/v1/completions", "prompt", lambda: '\\",[{' * (MILLION // 2), 200),
        ("/v1/completions", "prompt", lambda: [1] * (MAX_TOKEN_IDS + MAX_VALUES), 413),
        ("/detokenize", "tokens", lambda: [1] * MAX_TOKEN_IDS, 200),
    ],
    ids=range(5),
)
def test_a_prompt_may_fill_a_window_of_a_million_tokens(path, field, value, status):
    assert post(path, {"model": "m", field: value()}).status_code == status


def test_an_agents_request_at_the_limits_on_messages_and_tools_is_served():
    result = {"role": "tool", "tool_call_id": "c", "content": json.dumps([{"a": [1, 2]}] * 40)}
    turn = [calling(json.dumps({"path": "a.py", "text": "x = [1, 2]\n" * 9}), 4), result]
    fields = {f"p{index}": {"type": "string", "description": "What it is"} for index in range(40)}
    tools = [tool(f"f{index}", {"type": "object", "properties": fields}) for index in range(256)]
    body = CHAT | {"messages": turn * 2048, "tools": tools}
    assert post("/v1/chat/completions", body).status_code == 200


@pytest.mark.parametrize("first", ["{}", '{"cut off'])
def test_the_values_in_tool_calls_arguments_are_limited_too(first):
    script, arguments = Script(), json.dumps({"a": [[]] * 20_000})
    messages = [calling(first, 1), calling(arguments, 7)]
    response = post("/v1/chat/completions", CHAT | {"messages": messages}, script)
    assert (response.status_code, script.jobs) == (400, [])
    assert "arguments of the tool calls" in response.json()["error"]["message"]


def test_a_change_with_many_unknown_fields_makes_one_error_and_not_one_for_each():
    error = post("/fleet/pause", dict.fromkeys(range(1000), 0)).json()["error"]
    assert "over 128 fields" in error["message"]


def test_the_event_loop_gets_turns_between_large_bodies_that_arrive_together(monkeypatch):
    turn, parsed_in = 0, []

    def decode_body(body):
        parsed_in.append(turn)
        return json_limits.decode_body(body)

    async def run():
        nonlocal turn
        transport, body = httpx.ASGITransport(serve().app), COMPLETION | {"unknown": [[]] * 30_000}
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            posts = asyncio.gather(*(client.post("/v1/completions", json=body) for _ in range(4)))
            while not posts.done():
                turn += 1
                await asyncio.sleep(0)
        return [response.status_code for response in posts.result()]

    monkeypatch.setattr(http, "decode_body", decode_body)
    assert asyncio.run(run()) == [200] * 4
    assert len(set(parsed_in)) == 4
