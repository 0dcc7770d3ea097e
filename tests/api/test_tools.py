"""Tool calls, from a chat's template to its response."""

import json

import pytest

from spectre_ray.api.template import ChatTemplate
from spectre_ray.api.tool_formats import TOOL_FORMATS
from spectre_ray.models.checkpoint import Checkpoint
from tests.api.test_routes import CHAT, events
from tests.support.memory_fleet import make_engine, plain
from tests.support.templates import BY_FORMAT, NO_TOOLS, THINKER, UNKNOWN_FORMAT

ARGUMENTS = {"city": "Oslo", "days": 2}
PROPERTIES = {"city": {"type": "string", "enum": ["Oslo"]}, "days": {"enum": [1, 2]}}
SCHEMA = {"properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
NAMED = {"type": "function", "function": {"name": "weather"}}


def tool(name="weather", parameters=SCHEMA, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def chat(model, **fields):
    return model.http.post("/v1/chat/completions", json=CHAT | fields)


def calls_in(response):
    calls = response.json()["choices"][0]["message"].get("tool_calls", [])
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]


def history(arguments):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}
    return [*CHAT["messages"], {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", BY_FORMAT)
def test_a_call_is_read_in_the_format_that_the_template_writes(model_with, name, strict):
    written = TOOL_FORMATS[name].write("weather", ARGUMENTS)
    model, tools = model_with(BY_FORMAT[name], written), [tool(strict=strict)]

    whole = chat(model, tools=tools)
    chunks = [each["choices"][0] for each in events(chat(model, tools=tools, stream=True))]
    first, *rest = [call for each in chunks for call in each["delta"].get("tool_calls", [])]

    assert calls_in(whole) == [("weather", ARGUMENTS)]
    assert (
        whole.json()["choices"][0]["finish_reason"] == chunks[-1]["finish_reason"] == "tool_calls"
    )
    assert (first["function"]["name"], {call["index"] for call in rest}) == ("weather", {0})
    assert json.loads("".join(c["function"]["arguments"] for c in (first, *rest))) == ARGUMENTS
    chat(model, tools=tools, messages=history(json.dumps(ARGUMENTS)))
    assert written in model.prompts[-1]


@pytest.mark.parametrize("template", [*BY_FORMAT.values(), THINKER, NO_TOOLS], ids=range(7))
@pytest.mark.parametrize(
    "arguments", ['{"city": "Oslo"}', '{"city": "Oslo', r'{"city": "Oslo\ud83d"}']
)
def test_no_template_drops_a_call_or_a_result_of_the_history(model_with, template, arguments):
    model = model_with(template, "Hi")
    chat(model, messages=history(arguments)).raise_for_status()
    assert [word in model.prompts[0] for word in ("weather", "Oslo", "Sunny")] == [True] * 3


def test_a_call_that_we_write_for_a_template_keeps_its_arguments_as_text(model):
    def tokens(city):
        body = CHAT | {"messages": history(json.dumps({"city": city}))}
        return model.http.post("/tokenize", json=body).json()["count"]

    for marker in ("</tool_call>", "<|im_end|>"):
        assert tokens(marker) == tokens("x" * len(marker))


def test_a_system_message_that_a_template_would_drop_is_kept(model):
    roles = ["system", "developer", "user", "system"]
    chat(model, messages=[{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)])
    assert all(f"text {i}" in model.prompts[0] for i in range(4))


@pytest.mark.parametrize("role", ["user", "developer"])
def test_what_is_made_a_users_keeps_the_roles_alternating(model_with, role):
    alternating = (
        "{% for m in messages if (m.role == 'user') != (messages.index(m) is even) %}"
        "{{ raise_exception('roles must alternate') }}{% endfor %}"
    )
    model = model_with(alternating + NO_TOOLS)
    chat(model, messages=[*history("{}"), {"role": role, "content": "Go on"}]).raise_for_status()
    assert "user\nThe function returned: Sunny\nGo on<|im_end|>" in model.prompts[0]


def test_a_message_that_is_split_into_its_calls_says_its_text_once(model_with):
    model, (asked, called, result) = model_with(BY_FORMAT["llama3"]), history("{}")
    called |= {"content": "Checking.", "tool_calls": called["tool_calls"] * 3}
    chat(model, messages=[asked, called, result])
    assert [model.prompts[0].count(each) for each in ("Checking.", "weather")] == [1, 3]


def test_a_template_that_only_mentions_a_marker_has_no_format():
    assert ChatTemplate("{# <tool_call>{} #}" + NO_TOOLS, {}).capabilities.tool_format is None


@pytest.mark.parametrize("template", [NO_TOOLS, UNKNOWN_FORMAT], ids=["none", "unknown"])
def test_the_config_can_name_a_format_that_the_template_does_not_show(model_with, template):
    written = TOOL_FORMATS["glm45"].write("weather", ARGUMENTS)
    refused = chat(model_with(template, written), tools=[tool()])
    model = model_with(template, written, tool_format="glm45")

    assert "tool_call_parser" in refused.json()["error"]["message"]
    assert calls_in(chat(model, tools=[tool()])) == [("weather", ARGUMENTS)]
    assert "days" in model.prompts[0]


@pytest.mark.parametrize("choice", ["none", "required", NAMED])
def test_a_model_with_no_tool_template_honours_tool_choice(model_with, choice):
    model, engine = (
        model_with(NO_TOOLS),
        make_engine(model_with.folder(NO_TOOLS), max_model_len=999),
    )
    model.run = lambda request: [plain(engine, request)]
    tools = [tool(), tool("other")] if choice == NAMED else [tool()]
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    no_thinking = {str(model.tokenizer.token_to_id("<think>")): -100}

    response = chat(model, tools=tools, max_tokens=99, seed=1, logit_bias=no_thinking, **fields)

    calls = [(name, arguments["city"]) for name, arguments in calls_in(response)]
    assert calls == ([] if choice == "none" else [("weather", "Oslo")])
    assert bool(response.json()["choices"][0]["message"]["content"]) == (choice == "none")


@pytest.mark.parametrize(("mode", "status"), [("auto", 200), ("required", 400)])
def test_allowed_tools_narrows_what_may_be_called(model, mode, status):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [NAMED]}}
    fields = {"tools": [tool(), tool("other")], "tool_choice": choice}
    model.script = TOOL_FORMATS["hermes"].write("weather", ARGUMENTS)
    assert calls_in(chat(model, **fields)) == [("weather", ARGUMENTS)]

    model.script = TOOL_FORMATS["hermes"].write("other", ARGUMENTS)
    response = chat(model, **fields)  # which a grammar stops, or else is content
    assert (response.status_code, "tool_calls" in response.text) == (status, False)


def test_strict_binds_only_its_own_tool(model):
    unenforceable = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    model.script = TOOL_FORMATS["hermes"].write("other", {"a": 1})
    response = chat(model, tools=[tool(strict=True), tool("other", unenforceable)])
    assert calls_in(response) == [("other", {"a": 1})]


def test_a_strict_schema_that_a_tagged_format_cannot_enforce_is_refused(model_with):
    tools = [tool(parameters={"anyOf": [SCHEMA]}, strict=True)]
    error = chat(model_with(BY_FORMAT["qwen3_coder"]), tools=tools).json()["error"]
    assert "anyOf at '#' of the tool weather" in error["message"]


@pytest.mark.weights
@pytest.mark.extended
def test_smollm3s_own_template_is_given_its_calls():
    template = ChatTemplate.of(Checkpoint.fetch("HuggingFaceTB/SmolLM3-3B", None, weights=False))
    call = {"id": "1", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [*CHAT["messages"], {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert template.capabilities.tool_format == "hermes"
    assert TOOL_FORMATS["hermes"].write("weather", ARGUMENTS) in template.render(messages, {})


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tool_choice_none_bans_the_token_that_opens_a_call(model, choice):
    requests, recite = [], model.run
    model.run = lambda request: requests.append(request) or recite(request)
    chat(model, tools=[tool()], tool_choice=choice)
    ban = {model.tokenizer.token_to_id("<tool_call>"): -100}
    assert requests[0].sampling.logit_bias == (ban if choice == "none" else {})
