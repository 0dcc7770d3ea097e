"""The `openai` SDK and other clients' habits, against a real fleet with keys."""

import asyncio
import json
import re
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from tests.fleet.served import LARGE, SMALL

pytestmark = pytest.mark.fleet

ASK = {"model": LARGE, "messages": [{"role": "user", "content": "Hello"}], "seed": 5}


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=20, max_length=30)
    unit: Literal["C", "F"]


TOOL = openai.pydantic_function_tool(Weather)
WEATHER_FORMAT = {"type": "json_schema", "json_schema": {"schema": Weather.model_json_schema()}}


def test_a_wrong_key_is_refused_and_every_response_has_a_request_id(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.request_id
    assert client.chat.completions.create(**ASK, max_completion_tokens=1)._request_id


def test_a_model_card_has_its_root(client, steady):
    card = client.models.retrieve(LARGE)
    assert (card.root, card.max_model_len) == (steady["target"], 4096)


def test_keys_do_not_share_cached_prefixes(client):
    def cached(key):
        messages = [{"role": "user", "content": "y" * 100}]
        answer = client.with_options(api_key=key).chat.completions.create(
            model=LARGE, messages=messages, max_completion_tokens=1
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("first-key"), cached("first-key"), cached("second-key")] == [0, 96, 0]


def test_three_choices_differ_and_are_the_same_streamed(client):
    ask = ASK | {"n": 3, "max_completion_tokens": 30, "extra_body": {"ignore_eos": True}}
    whole, streamed = client.chat.completions.create(**ask), ["", "", ""]
    for chunk in client.chat.completions.create(**ask, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""

    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert streamed == [choice.message.content for choice in whole.choices]
    assert len(set(streamed)) == 3
    single = client.chat.completions.create(**ASK, max_completion_tokens=1)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        single.usage.prompt_tokens,
        90,
    )


def test_the_async_client_streams_the_same_text_and_logprobs(fleet, client):
    ask = ASK | {"max_completion_tokens": 40, "logprobs": True, "top_logprobs": 2}

    async def stream():
        async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="first-key") as client:
            return [
                chunk.choices[0]
                async for chunk in await client.chat.completions.create(**ask, stream=True)
            ]

    whole, parts = client.chat.completions.create(**ask), asyncio.run(stream())
    entries = whole.choices[0].logprobs.content
    assert "".join(part.delta.content or "" for part in parts) == whole.choices[0].message.content
    assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == entries
    assert len(entries) == whole.usage.completion_tokens
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_character_split_over_tokens_arrives_whole(fleet):
    only = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": "好🙂é"}}}
    events = fleet.events(LARGE, response_format=only, ignore_eos=False)
    pieces = [choice["text"] for event in events for choice in event["choices"]]
    assert "".join(pieces) == '"好🙂é"'


def test_parse_returns_a_pydantic_model(client):
    answer = client.chat.completions.parse(**ASK, response_format=Weather, reasoning_effort="none")
    assert isinstance(answer.choices[0].message.parsed, Weather)


@pytest.mark.parametrize(
    "feature",
    [
        {"frequency_penalty": 1.5},
        {"logprobs": 2},
        {"response_format": WEATHER_FORMAT, "ignore_eos": False},
    ],
)
def test_a_feature_keeps_its_text_and_its_drafts(fleet, feature):
    ask = {"temperature": 0.8, "seed": 2, "max_tokens": 300} | feature
    fast = fleet.complete(LARGE, **ask)
    assert fast["choices"] == fleet.complete(LARGE, speculation=False, **ask)["choices"]
    assert fast["speculation"]["accepted"] > 0


def test_a_tool_round_trip(client):
    ask = ASK | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    ask["reasoning_effort"] = "none"  # or its random weights may think for ever
    first = client.chat.completions.create(**ask)
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, first.choices[0].message.content) == (
        "tool_calls",
        None,
    )
    assert call.function.name == "Weather"
    Weather.model_validate_json(call.function.arguments)

    named = {"tool_choice": {"type": "function", "function": {"name": "Weather"}}}
    with client.chat.completions.stream(**ask | named) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    history = [*ASK["messages"], first.choices[0].message, result]
    second = client.chat.completions.create(
        model=LARGE, messages=history, tools=[TOOL], max_completion_tokens=5, seed=1
    )
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(call.function.arguments)
    with pytest.raises(openai.BadRequestError, match="no tool support"):
        client.chat.completions.create(model=SMALL, messages=history, tools=[TOOL])


def test_text_after_an_opened_think_is_reasoning(client):
    extra = {"chat_template_kwargs": {"think": True}, "ignore_eos": True}
    answer = client.chat.completions.create(**ASK, max_completion_tokens=30, extra_body=extra)
    assert answer.choices[0].message.reasoning_content
    assert not answer.choices[0].message.content


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_batched_token_ids_are_echoed_with_their_logprobs(fleet, max_tokens):
    prompts = [[70, 71, 72], [80, 81]]
    stops = list("!#$%&*")
    answer = fleet.complete(
        LARGE, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, stop=stops
    )
    assert answer["usage"]["prompt_tokens"] == 5
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        text = fleet.http.post("/detokenize", json={"model": LARGE, "tokens": prompt}).json()[
            "prompt"
        ]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert choice["text"].startswith(text)
        assert first is None
        assert len(rest) == len(prompt) - 1 + max_tokens
        assert all(logprob < 0 for logprob in rest)
        assert choice["logprobs"]["text_offset"][: len(prompt)] == list(range(len(prompt)))


def test_usage_can_come_with_every_chunk(fleet):
    events = list(fleet.events(LARGE, stream_options={"continuous_usage_stats": True}))
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts)
    assert counts[-1] == 64


def test_tokenize_and_detokenize_agree_with_a_chats_usage(fleet, client):
    tokens = fleet.http.post("/tokenize", json=ASK).json()["tokens"]
    assert (
        len(tokens)
        == client.chat.completions.create(**ASK, max_completion_tokens=1).usage.prompt_tokens
    )
    text = fleet.http.post("/detokenize", json={"model": LARGE, "tokens": tokens}).json()["prompt"]
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert (
        fleet.http.post("/tokenize", json={"model": LARGE, "prompt": text}).json()["tokens"]
        == tokens
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300, "top_p": 0, "top_k": 2**31 - 1, "seed": -(2**63)},
        {"temperature": 1e-5, "min_p": 1, "repetition_penalty": 0.01, "frequency_penalty": -2},
        {"temperature": 2, "top_p": 1e-300, "min_p": 1e-320, "logprobs": 20, "echo": True},
        {
            "temperature": 1,
            "logit_bias": dict.fromkeys(map(str, range(259)), -100),
            "min_tokens": 64,
        },
        {"prompt": "\x00", "stop": ["\x00" * 1024]},
    ],
)
def test_extreme_values_leave_the_engines_running(fleet, fields):
    pids = [replica["pid"] for replica in fleet.status()["replicas"]]
    assert fleet.complete(LARGE, **fields)["usage"]["completion_tokens"] == 64
    assert [replica["pid"] for replica in fleet.status()["replicas"]] == pids


def test_no_prompt_or_key_reaches_a_log(fleet, client):
    secret = "an-unrepeatable-confidence"
    client.completions.create(model=LARGE, prompt=secret)
    for bad in ({"max_tokens": 9999}, {"temperature": 9}, {"model": "other"}):
        body = {"model": LARGE, "prompt": secret} | bad
        assert fleet.http.post("/v1/completions", json=body).is_client_error

    logs = Path(re.search("Logs are in (.*)", fleet.output)[1])
    written = b"".join(path.read_bytes() for path in logs.rglob("*") if path.is_file())
    assert b"drafts for" in written
    assert secret.encode() not in written
    assert b"first-key" not in written
    assert b"admin-key" not in written
    assert secret not in json.dumps(fleet.status())
