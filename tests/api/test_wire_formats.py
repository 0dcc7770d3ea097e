"""Responses and Messages, through the vendors' SDKs, which check each body against their types."""

import json

import anthropic
import openai
import pytest
from anthropic.types import message_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel

from spectre_ray.api.access import Keys
from spectre_ray.api.errors import ApiError
from tests.api.test_tools import ARGUMENTS, SCHEMA, tool
from tests.support.local_model import WINDOW, listening
from tests.support.memory_fleet import make_engine, paired
from tests.support.templates import BY_FORMAT, THINKER

HI = [{"role": "user", "content": "Hi"}]
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>'
FULL = f"<think>hm</think>\n\nSure.{CALL}\n{CALL}"
RESPONSE = {"model": "m", "input": "Hi"}
MESSAGE = {"model": "m", "messages": HI, "max_tokens": 500}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
CLIENT_TOOL = {"name": "weather", "input_schema": SCHEMA}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
BODIES = {"responses": RESPONSE, "messages": MESSAGE}


class City(BaseModel):
    name: str


@pytest.fixture(scope="module")
def served(model_with):
    model = model_with(THINKER, keys=Keys(["key"]))
    model.http.headers["x-api-key"] = "key"
    options = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
    with (
        listening(model.app) as url,
        openai.OpenAI(base_url=f"{url}/v1", **options) as gpt,
        anthropic.Anthropic(base_url=url, **options) as claude,
    ):
        yield model, gpt, claude


def without_ids(items):
    return [
        item.model_dump(
            include={"type", "status", "content", "name", "arguments", "text", "thinking", "input"},
            exclude_none=True,
            warnings=False,
        )
        for item in items
    ]


def test_a_response_has_an_item_for_each_part_and_its_stream_survives_a_replica(served):
    model, gpt, _ = served
    model.script = FULL
    whole = gpt.responses.create(**RESPONSE, tools=[FUNCTION], store=True, metadata={"a": "b"})
    model.lose_a_replica()
    with gpt.responses.stream(**RESPONSE, tools=[FUNCTION]) as stream:
        events = list(stream)

    thought, said, first, second = whole.output
    assert (thought.content[0].text, said.content[0].text) == ("hm", "Sure.")
    assert json.loads(first.arguments) == json.loads(second.arguments) == ARGUMENTS
    assert first.call_id != second.call_id
    assert whole.usage.output_tokens_details.reasoning_tokens == 4
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(done) == without_ids(whole.output)
    assert [item.id for item in done] == [item.id for item in events[-1].response.output]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == "hmSure." + first.arguments * 2
    assert (events[-1].type, events[-1].response.usage) == ("response.completed", whole.usage)


def test_a_message_has_a_block_for_each_part_and_its_stream_survives_a_replica(served):
    model, _, claude = served
    model.script, ask = FULL, MESSAGE | THINKING | {"tools": [CLIENT_TOOL]}
    whole = claude.messages.create(**ask)
    model.lose_a_replica()
    with claude.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()

    thought, said, first, second = whole.content
    assert (thought.thinking, said.text, first.input, second.input) == (
        "hm",
        "Sure.",
        *[ARGUMENTS] * 2,
    )
    assert without_ids(streamed.content) == without_ids(whole.content)
    assert streamed.stop_reason == whole.stop_reason == "tool_use"
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    del ask["max_tokens"]
    assert claude.messages.count_tokens(**ask).input_tokens == whole.usage.input_tokens


def test_a_broken_call_in_a_stream_does_not_lose_the_next(served):
    model, gpt, _ = served
    model.script = CALL.replace("2}", "oops}") + CALL
    with gpt.responses.stream(**RESPONSE, tools=[FUNCTION]) as stream:
        items = stream.get_final_response().output
    assert [item.status for item in items if item.type == "function_call"] == [
        "incomplete",
        "completed",
    ]


def test_a_streamed_message_has_no_part_of_a_broken_call_as_an_input(served):
    model, _, claude = served
    broken, ask = CALL.replace("2}", "oops}"), MESSAGE | {"tools": [CLIENT_TOOL]}
    model.script = f"Sure.{broken}{CALL}"
    with claude.messages.stream(**ask) as stream:
        streamed = stream.get_final_message().content

    assert without_ids(streamed) == without_ids(claude.messages.create(**ask).content)
    said, called = streamed
    assert (said.text, called.input) == (f"Sure.{broken}", ARGUMENTS)


@pytest.mark.parametrize("is_eager", [False, True])
def test_an_input_streams_in_pieces_if_its_tool_asks_and_no_round_is_silent(model, is_eager):
    model.script, tools = CALL, [CLIENT_TOOL | {"eager_input_streaming": is_eager}]
    text = model.http.post("/v1/messages", json=MESSAGE | {"tools": tools, "stream": True}).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    pieces = [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"]

    assert (json.loads("".join(pieces)), len(pieces) > 1) == (ARGUMENTS, is_eager)
    assert len(events) > len(model.tokenizer.encode(CALL).ids) / 3


def test_one_conversation_is_one_prompt_in_every_format(model_with):
    model, arguments = (
        model_with(BY_FORMAT["hermes"] + "{{ messages[2].reasoning }}"),
        json.dumps(ARGUMENTS),
    )
    call = {"id": "c", "function": {"name": "weather", "arguments": arguments}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "Sure.", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Sure."}]},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "text", "text": "Sure."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}
    turns = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    for route, body in {
        "chat/completions": {"messages": chat, "tools": [tool()]},
        "responses": {"instructions": "Be brief.", "input": items, "tools": [FUNCTION]},
        "messages": MESSAGE | {"system": "Be brief.", "messages": turns, "tools": [CLIENT_TOOL]},
    }.items():
        model.http.post(f"/v1/{route}", json=body | {"model": "m"}).raise_for_status()
    assert model.prompts == [model.prompts[0]] * 3
    assert model.prompts[0].endswith("hm")


def test_structured_output_is_parsed_and_enforced(served):
    model, gpt, claude = served
    asks = (
        lambda: gpt.responses.parse(**RESPONSE, text_format=City).output_parsed,
        lambda: claude.messages.parse(**MESSAGE, output_format=City).parsed_output,
    )
    for ask in asks:
        model.script = '{"name": "Oslo"}'
        assert ask() == City(name="Oslo")
        model.script = "Oslo"
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
            ask()


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("responses", {"tools": [FUNCTION], "tool_choice": "required"}),
        (
            "responses",
            {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "weather"}},
        ),
        ("messages", {"tools": [CLIENT_TOOL], "tool_choice": {"type": "any"}}),
        ("messages", {"tools": [CLIENT_TOOL], "tool_choice": {"type": "tool", "name": "weather"}}),
    ],
)
def test_a_forced_tool_is_enforced(model, route, fields):
    for model.script, status in ((CALL, 200), ("Hello", 400)):
        assert model.http.post(f"/v1/{route}", json=BODIES[route] | fields).status_code == status


def test_why_an_answer_ended(served):
    model, gpt, claude = served
    model.script = "one two"
    cut = gpt.responses.create(**RESPONSE, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    long = [{"role": "user", "content": "a" * (WINDOW - 40)}]
    for fields, expected in [
        ({}, ("one two", "end_turn", None)),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"stop_sequences": ["x", " t"]}, ("one", "stop_sequence", " t")),
        ({"messages": long}, ("one tw", "model_context_window_exceeded", None)),
    ]:
        message = claude.messages.create(**MESSAGE | fields)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_messages_think_only_when_asked_and_go_on_from_a_prefill(model):
    prefill = {"messages": [*HI, {"role": "assistant", "content": "It is"}]}
    for fields in ({}, THINKING, prefill):
        model.http.post("/v1/messages", json=MESSAGE | fields)
    ends = [prompt.rpartition("assistant\n")[2] for prompt in model.prompts]
    assert ends == ["<think>\n\n</think>\n", "", "It is"]


def test_an_error_in_a_stream_is_raised_by_each_sdk(served):
    model, gpt, claude = served
    model.script, model.faults = "a long answer", [ApiError(503, "it broke")] * 2
    with pytest.raises(openai.APIError, match="it broke"):
        list(gpt.responses.create(**RESPONSE, stream=True))
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        list(claude.messages.create(**MESSAGE, stream=True))


@pytest.mark.parametrize(
    ("key", "fields", "kind"),
    [
        ("wrong", {}, "authentication_error"),
        ("key", {"model": "other"}, "not_found_error"),
        ("key", {"max_tokens": 0, "stream": True}, "invalid_request_error"),
    ],
)
def test_errors_of_messages_have_anthropics_shape(served, key, fields, kind):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        served[2].with_options(api_key=key).messages.create(**MESSAGE | fields)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == kind


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "stores no responses"),
        ("responses", {"conversation": "conv_1"}, "stores no responses"),
        ("responses", {"background": True}, "background is not supported"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ("responses", {"input": [{"type": "function_call_output"}]}, "needs call_id"),
        ("responses", {"input": [{"type": "reasoning"}]}, "no message"),
        ("responses", {"input": user({"type": "input_image"})}, "input[0].content[0].type"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search'"),
        ("responses", {"tools": [tool()]}, '"name": NAME'),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "needs schema"),
        ("responses", {"response_format": {"type": "json_object"}}, "send text:"),
        ("responses", {"max_tokens": 5}, "use max_output_tokens"),
        ("responses", {"n": 2}, "/v1/chat/completions"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ("messages", {"messages": user({"type": "image"})}, "'image'"),
        ("messages", {"messages": user()}, "no content"),
        ("messages", {"messages": user({"type": "thinking", "thinking": "a"})}, "role assistant"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ("messages", {"tools": [{"name": "f", "parameters": SCHEMA}]}, "input_schema"),
        ("messages", {"tool_choice": {"type": "tool", "name": "f"}}, "not in tools"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "a"}}, "stores no"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ("messages", {"temprature": 1}, "use temperature"),
    ],
)
def test_what_is_not_served_is_refused_by_name(model, route, fields, words):
    response = model.http.post(f"/v1/{route}", json=BODIES[route] | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "lacking"),
    [
        (
            "responses",
            response_create_params.ResponseCreateParamsBase,
            "background context_management conversation image moderation previous_response_id "
            "prompt top_logprobs",
        ),
        ("messages", message_create_params.MessageCreateParamsBase, "container"),
    ],
)
def test_no_field_of_a_vendors_is_taken_for_a_misspelling(model, route, fields, lacking):
    def is_refused(name):
        return (
            "not supported"
            in model.http.post(f"/v1/{route}", json=BODIES[route] | {name: "x"}).text
        )

    assert set(filter(is_refused, fields.__annotations__)) == set(lacking.split())


@pytest.mark.parametrize(("route", "answer"), [("responses", "output"), ("messages", "content")])
def test_speculation_changes_no_text(model, model_with, route, answer):
    def run(request):
        engines = (make_engine(model_with.folder(THINKER)) for _ in range(2))
        fleet, target, _ = paired(*engines)
        target.submit(request)
        fleet.run()
        return fleet.outputs[request.id]

    model.run = run
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    body = BODIES[route] | {limit: 60, "seed": 3, "ignore_eos": True}
    fast, slow = (
        model.http.post(f"/v1/{route}", json=body | {"speculation": each}).json()
        for each in (True, False)
    )
    texts = [[item.get("content", item) for item in each[answer]] for each in (fast, slow)]
    assert texts[0] == texts[1] != []
    assert fast["speculation"]["accepted"] > slow["speculation"]["accepted"] == 0
