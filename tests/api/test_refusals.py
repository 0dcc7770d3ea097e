"""A request is obeyed, or refused with the right spelling. What asks for nothing is ignored."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

from tests.api.test_routes import CHAT, COMPLETION, Script, serve

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORMAT, TOOL = '"json_schema": {"schema": SCHEMA}', '"parameters": SCHEMA'


@pytest.fixture(scope="module")
def post():
    script = Script()
    client = serve(script)

    def post(body):
        """The error, or else the job."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        response = client.post(path, json={"seed": 1} | body)
        assert response.status_code in (200, 400)
        return response.json()["error"] if response.is_error else script.jobs[-1]

    return post


def formatted(kind, **fields):
    return {"response_format": {"type": kind, **fields}}


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


@pytest.mark.parametrize("body", [CHAT, COMPLETION], ids=["chat", "completion"])
@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("json_schema", SCHEMA, FORMAT),
        ("grammar", "root ::= 'a'", "use structured_outputs.grammar"),
        ("format", "json", FORMAT),
        ("system", "Be brief.", "messages|chat/completions"),
        ("extra_body", {"top_k": 3}, "top of the body"),
        ("max_new_tokens", 5, "use max_tokens"),
        ("maxOutputTokens", 5, "use max_tokens"),
        ("n_predict", 5, "use max_tokens"),
        ("stop_sequences", ["a"], "use stop"),
        ("temprature", 0, "use temperature"),
        ("tempreture", 0.5, "use temperature"),
        ("max_token", 5, "use max_tokens"),
        ("topP", 0.5, "use top_p"),
        ("stpo", "a", "use stop"),
        ("do_sample", False, "use temperature"),
        ("do_sample", True, "use temperature"),  # the checkpoint's default may be greedy
        ("repitition_penality", 1.1, "use repetition_penalty"),
        ("text", {"format": {"type": "json_schema", "schema": SCHEMA}}, FORMAT),
        ("speculative", False, "use speculation"),
        ("speculate", False, "use speculation"),
        ("disable_speculation", True, "use speculation"),
        ("best_of", 2, "leave it out"),
        ("moderation", {"model": "omni-moderation-latest"}, "leave it out"),
    ],
)
def test_another_name_for_a_field_is_refused_with_ours(post, body, name, value, way_out):
    error = post(body | {name: value})
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert any(each in error["message"] for each in way_out.split("|"))


@pytest.mark.parametrize(
    ("fields", "param", "way_out"),
    [
        (formatted("json_object", schema=SCHEMA), "response_format.schema", FORMAT),
        (formatted("json_schema", schema=SCHEMA), "response_format.schema", FORMAT),
        (
            formatted("json_object", json_schema={"schema": SCHEMA}),
            "response_format",
            "type json_s",
        ),
        (formatted("json_schema", json_schema=SCHEMA), "response_format.json_schema", FORMAT),
        (
            formatted("json_schema", json_schema={"properties": SCHEMA["properties"]}),
            "response_format.json_schema.properties",
            FORMAT,
        ),
        (
            formatted("json_schema", json_schema={"name": "s", "definition": SCHEMA}),
            "response_format.json_schema.definition",
            FORMAT,
        ),
        (
            formatted("json_schema", json_schema={"schema": {"name": "s", "schema": SCHEMA}}),
            "response_format.json_schema.schema",
            "under 'schema'",
        ),
        (formatted("json_schema", json_schema={"name": "s"}), "response_format", FORMAT),
        (function(parameters=SCHEMA | {"requierd": ["a"]}, strict=True), "tools", "use required"),
        (function(parameters={"a": "string"}, strict=True), "tools", '"properties"'),
        (function(input_schema=SCHEMA), "tools[0].function.input_schema", TOOL),
        (function(parameters=SCHEMA, required=["a"]), "tools[0].function.required", TOOL),
        (function(paramters=SCHEMA), "tools[0].function.paramters", TOOL),
        (function(parameters=SCHEMA["properties"], strict=True), "tools", '"properties"'),
        ({"tools": [{"name": "f", "input_schema": SCHEMA}]}, "tools[0].input_schema", TOOL),
        ({"tools": [function()["tools"][0] | {"strict": True}]}, "tools[0].strict", "in function"),
        ({"tools": function()["tools"] + function(strict=True)["tools"]}, "tools", "named f"),
        ({"stream_options": {"includeUsage": True}}, "stream_options.includeUsage", "include_u"),
        ({"enable_thinking": False}, "enable_thinking", "chat_template_kwargs"),
        ({"web_search_options": {}}, "web_search_options", "leave it out"),
        ({"messages": [{"role": "assistant", "prefix": True}]}, "messages[0].prefix", "continue_"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type", "'custom'"),
        ({"tool_choice": {"type": "custom", "custom": {}}}, "tool_choice.type", "'custom'"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "needs function"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "keep one"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp", "use regex"),
        (dict.fromkeys(map(str, range(200)), 1), None, "over 128 fields"),
    ],
)
def test_what_is_in_the_wrong_place_is_refused_with_the_right_one(post, fields, param, way_out):
    error = post(CHAT | fields)
    assert error["param"] == param
    assert way_out in error["message"]


@pytest.mark.parametrize("body", [CHAT, COMPLETION], ids=["chat", "completion"])
@pytest.mark.parametrize(
    "fields",
    [
        {"system": "", "grammar": "", "json_schema": {}, "extra_body": {}, "stop_sequences": []},
        {"temprature": None, "n_predict": -1, "typical_p": 1.0, "length_penalty": 1, "top_a": 0},
        {"max_new_tokens": 7, "do_sample": False, "extra_body": {"max_tokens": 7, "top_k": None}},
        {"request_id": "a", "stream_id": "a", "prompt_id": "a", "priority": 0, "top_secret": 1},
        {"cache_prompt": True, "return_token_ids": True, "models": ["a"], "tags": ["a"]},
        {"text": {"format": {"type": "text"}}, "speculative": True},
        {"text": "a"},
        {"store": True, "metadata": {"a": "b"}, "verbosity": "low", "service_tier": "flex"},
        {"guided_json": {}, "guided_choice": [], "structured_outputs": {}, "stop_token_ids": []},
        {"reasoning_format": "auto", "": 1},
    ],
)
def test_what_asks_for_nothing_more_is_ignored(post, body, fields):
    body = body | {"max_tokens": 7, "temperature": 0}
    assert post(body | fields).max_tokens == 7
    assert post(body | fields) == post(body)


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (CHAT, chat_params.CompletionCreateParamsBase),
        (COMPLETION, completion_create_params.CompletionCreateParamsBase),
    ],
)
def test_no_field_of_openais_is_taken_for_a_misspelling(post, body, fields):
    errors = {name: post(body | {name: "x"}) for name in fields.__annotations__.keys() - {"model"}}
    refused = {
        name
        for name, error in errors.items()
        if isinstance(error, dict) and error["code"] == "unsupported_parameter"
    }
    assert refused >= ({"audio"} if "messages" in body else {"suffix"})
    assert refused <= {
        *("audio", "best_of", "function_call", "functions", "modalities", "moderation"),
        *("suffix", "web_search_options"),
    }


USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.mark.parametrize(
    "body",
    [
        COMPLETION | USAGE | {"repetition_penalty": 1.0, "logprobs": None, "ignore_eos": True},
        CHAT | USAGE | {"max_completion_tokens": 7, "stop": None, "ignore_eos": True},
        COMPLETION | {"prompt": ["Hi"], "min_tokens": 7},
        COMPLETION | {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "stop": list("abcde")},
    ],
    ids=["vllm-bench", "guidellm", "aiperf", "lm-eval"],
)
def test_what_benchmark_clients_send_is_served(post, body):
    assert post(body | {"max_tokens": 7}).max_tokens == 7


@pytest.mark.parametrize("body", [CHAT, COMPLETION], ids=["chat", "completion"])
def test_of_two_limits_both_hold(post, body):
    assert post(body | {"max_tokens": 3, "max_completion_tokens": 30}).max_tokens == 3
    assert post(body | {"max_completion_tokens": 30}).max_tokens == 30


def test_tokenize_refuses_for_a_chat_only_what_a_chat_cannot_have():
    client = serve()
    assert client.post("/tokenize", json=COMPLETION | {"add_special_tokens": True}).is_success
    for extra in ("system", "prompt"):
        assert client.post("/tokenize", json=CHAT | {extra: "a"}).json()["error"]["param"] == extra


@pytest.mark.parametrize(
    ("schema", "way_out"),
    [
        ({"city": "string", "population": "integer"}, '"properties"'),
        ({"city": "its name"}, '"properties"'),
        ({"title": "string"}, '"properties"'),
        ({"type": "array", "items": {"city": "string"}}, '"properties"'),
        (SCHEMA | {"requierd": ["a"]}, "use required"),
        ({"properties": {"a": {"anyOf": [{"type": "string", "max_length": 3}]}}}, "use maxLength"),
    ],
)
def test_a_schema_that_would_enforce_less_than_it_says_is_refused(post, schema, way_out):
    error = post(CHAT | formatted("json_schema", json_schema={"schema": schema}))
    assert way_out in error["message"]


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"$schema": "https://json-schema.org/draft/2020-12/schema", "description": "Anything"},
        SCHEMA | {"note": "a", "nullable": True, "propertyOrdering": ["a"], "x-requierd": 1},
        {"properties": {"requierd": {"default": "string"}, "item": {"const": {"tpye": "string"}}}},
        {"type": "string", "javaType": "string", "enumNames": ["a"]},
    ],
)
def test_a_schemas_annotations_names_and_values_are_its_own(post, schema):
    assert post(CHAT | formatted("json_schema", json_schema={"schema": schema})).schema == schema
