"""Reasoning, and the fields that vLLM's users rely on."""

import pytest

from tests.api.test_routes import CHAT, COMPLETION, events
from tests.api.test_tools import chat
from tests.support.local_model import LocalModel
from tests.support.memory_fleet import make_engine, make_request, paired, plain
from tests.support.templates import NO_TOOLS


def complete(model, **fields):
    body = COMPLETION | {"max_tokens": 99} | fields
    return model.http.post("/v1/completions", json=body).json()["choices"][0]


@pytest.mark.parametrize(
    ("script", "reasoning", "tokens"),
    [("<think>hmmm</think>\n\nYes", "hmmm", 6), ("<think>hm", "hm", 4), ("No </think>", None, 0)],
)
def test_reasoning_has_both_names_and_its_tokens_are_counted(model, script, reasoning, tokens):
    model.script = script
    whole = chat(model).json()
    *chunks, last = events(chat(model, stream=True, stream_options={"include_usage": True}))

    for name in ("reasoning", "reasoning_content"):
        assert whole["choices"][0]["message"].get(name) == reasoning
        assert "".join(c["choices"][0]["delta"].get(name, "") for c in chunks) == (reasoning or "")
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": tokens}
    assert last["usage"] == whole["usage"]


def test_reasoning_is_counted_where_its_markers_take_several_tokens(tiny):
    model = LocalModel(tiny, "<think>hm</think>Yes, indeed")
    usage = events(chat(model, stream=True, stream_options={"include_usage": True}))[-1]["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len("<think>hm</think>")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_template_gets_earlier_reasoning_under_both_names(model_with, name):
    model = model_with("{{ messages[1].reasoning }} {{ messages[1].reasoning_content }}")
    chat(model, messages=[*CHAT["messages"], {"role": "assistant", name: "hm"}])
    assert model.prompts == ["hm hm"]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "/"),
        ({"reasoning_effort": "none"}, "none/False"),
        ({"reasoning_effort": "high"}, "high/True"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "low/0"),
    ],
)
def test_reasoning_effort_reaches_the_template(model_with, fields, prompt):
    model = model_with("{{ reasoning_effort }}/{{ enable_thinking }}")
    chat(model, **fields)
    assert model.prompts == [prompt]


@pytest.mark.parametrize(("effort", "status"), [(None, 200), ("none", 400)])
def test_a_schema_lets_a_model_think_unless_thinking_is_off(model, effort, status):
    model.script = "<think>hm</think>\n{}"
    response = chat(model, response_format={"type": "json_object"}, reasoning_effort=effort)
    assert response.status_code == status


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "abcd", None),
        ({"skip_special_tokens": False}, "ab<|im_start|>cd", None),
        ({"stop": "cd"}, "ab", "cd"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "abc", "bc"),
        (
            {"stop": "<|im_start|>", "include_stop_str_in_output": True},
            "ab<|im_start|>",
            "<|im_start|>",
        ),
        ({"stop_token_ids": [1]}, "ab", 1),
        ({"stop_token_ids": [69], "ignore_eos": True}, "ab", 69),  # which is c
        ({"stop_token_ids": [69], "include_stop_str_in_output": True}, "abc", 69),
    ],
)
def test_what_ends_an_answer_and_what_its_text_keeps(model, fields, text, reason):
    model.script = "ab<|im_start|>cd"
    choice = complete(model, **fields)
    assert (choice["text"], choice["finish_reason"], choice.get("stop_reason")) == (
        text,
        "stop",
        reason,
    )


def test_a_stop_token_in_an_accepted_run_ends_the_answer_there(tiny):
    tokens = plain(make_engine(tiny), make_request()).tokens
    end = next(i for i in range(20, 60) if tokens[i] not in tokens[:i])
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny))
    target.submit(make_request(stop_token_ids=frozenset([tokens[end]]), interval_s=60))
    fleet.run()

    answer = fleet.answer("r0")
    assert (answer.tokens, answer.stop_reason) == (tokens[: end + 1], tokens[end])
    assert answer.usage.accepted > 0
    assert len(target.plans) <= end


@pytest.mark.parametrize(("skip", "offsets"), [(True, [0, 1, 1, 2]), (False, [0, 1, 13, 14])])
def test_offsets_and_bytes_agree_with_the_text_around_special_tokens(model, skip, offsets):
    model.script = "a<|im_start|>b"
    logprobs = complete(model, logprobs=0, skip_special_tokens=skip)["logprobs"]
    choice = chat(model, logprobs=True, skip_special_tokens=skip).json()["choices"][0]

    assert logprobs["tokens"] == ["a", "<|im_start|>", "b", "<|im_end|>"]
    assert logprobs["text_offset"] == offsets
    spelt = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert spelt.decode() == choice["message"]["content"]


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "It is <|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "It is <|im_end|>\n"),
        ({"continue_final_message": True}, "assistant\nIt is "),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nIt is "),
    ],
)
def test_where_a_prompt_ends(model_with, fields, end):
    model = model_with(NO_TOOLS)
    chat(model, messages=[*CHAT["messages"], {"role": "assistant", "content": "It is "}], **fields)
    assert model.prompts[0].endswith(end)


def test_a_continued_thought_is_reasoning(model):
    model.script, begun = "m</think>Yes", {"role": "assistant", "content": "<think>" + "h" * 99}
    response = chat(model, messages=[*CHAT["messages"], begun], continue_final_message=True)
    message = response.json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("m", "Yes")


@pytest.mark.parametrize(
    ("kind", "value", "right", "wrong"),
    [
        ("json", {"type": "integer"}, "12", "a"),
        ("json", '{"type": "integer"}', "12", "a"),
        ("regex", r"\d+/\d+\n", "1/2\n", "1/a"),
        ("choice", ["yes", 'n"o 🙂'], 'n"o 🙂', "maybe"),
        ("grammar", 'root ::= "a" [0-9]+', "a12", "b"),
        ("grammar", 'start: "a" NUMBER\nNUMBER: /[0-9]+/', "a12", "b"),
    ],
)
def test_structured_outputs_and_guided_fields_are_enforced(model, kind, value, right, wrong):
    for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        model.script = right
        assert complete(model, **fields)["text"] == right
        model.script = wrong
        assert "cannot be enforced" in chat(model, **fields).json()["error"]["message"]


@pytest.mark.parametrize("outputs", [{"regex": "("}, {"grammar": "root ::= ("}, {"grammar": "}"}])
def test_a_bad_grammar_is_a_400_before_the_stream(model, outputs):
    response = chat(model, structured_outputs=outputs, stream=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "structured_outputs")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/v1/embeddings", "only generate text"),
        ("/v1/responses/resp_1", "stores no responses"),
        ("/v1/messages/batches", "side by side"),
        ("/chat/completions", "end the base URL with /v1"),
        ("/v1/v1/messages", "leave /v1 off"),
        ("/other", "no such route"),
    ],
)
def test_a_known_route_that_is_not_served_says_so(model, path, reason):
    response = model.http.post(path, json={})
    assert response.status_code == 404
    assert reason in response.json()["error"]["message"]
