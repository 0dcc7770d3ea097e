"""What each grammar lets a model write, with its markers as one token each or as plain text."""

import asyncio

import pytest
from llguidance import LLMatcher, LLTokenizer

from spectre_ray.api.grammar_check import grammar_faults
from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.tool_formats import TOOL_FORMATS
from tests.support.checkpoints import END_TOKEN, byte_tokenizer

NUMBER = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
SCHEMAS = {"add": NUMBER | {"$defs": {"n": {"type": "integer"}}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
BARE_CALL = '{"name": "add", "parameters": {"a": 1}}'
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"]
MARKERS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
MISTRAL = Dialect("mistral")
MISTRAL_CALLS = [
    '[TOOL_CALLS]add[ARGS]{"a": 1}' * 2,
    '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]',
]
HERMES, LLAMA3, THINKING = Dialect("hermes"), Dialect("llama3"), Dialect("hermes", True)
REQUIRED, STRICT = (
    Tools(SCHEMAS, required=True),
    Tools(SCHEMAS | {"say": NUMBER}, strict=frozenset(["add"])),
)


@pytest.mark.parametrize("markers", [[], MARKERS])
@pytest.mark.parametrize(
    ("schema", "tools", "dialect", "allowed", "refused"),
    [
        ({"type": "object"}, None, HERMES, ['{"a": [1, 2]}'], ["[]", '{"a":    1}', "Hi"]),
        ({"type": "object"}, None, THINKING, ["hm</think>\n\n{}"], ["hm</think>Hi"]),
        ({"type": "object"}, Tools(SCHEMAS), HERMES, ["{}", CALL], ["Hi"]),
        (None, REQUIRED, HERMES, [CALL, f"{CALL}\n{CALL}"], ["Hi", CALL.replace("1", '"x"')]),
        (None, Tools(SCHEMAS, True, parallel=False), HERMES, [CALL], [f"{CALL}\n{CALL}"]),
        (None, STRICT, HERMES, ["Hi", CALL, f"Sure. {CALL}"], [CALL.replace("1", '"x"')]),
        (None, STRICT, HERMES, [CALL.replace("1", '"x"').replace("add", "say")], []),
        (None, REQUIRED, THINKING, [f"Use <tool_call></tool_call> tags</think>{CALL}"], [CALL]),
        ("start: /[0-9]+/", None, THINKING, ["hm</think>12"], ["hm</think>a"]),
        ('root ::= "a" [0-9]', None, HERMES, ["a1"], ["a", "1"]),
        (None, REQUIRED, MISTRAL, MISTRAL_CALLS, [MISTRAL_CALLS[0].replace("1", '"x"'), "Hi"]),
        (None, REQUIRED, LLAMA3, [BARE_CALL], ["Hi", BARE_CALL.replace("add", "sub")]),
        (None, STRICT, LLAMA3, ["Hi", BARE_CALL], [BARE_CALL.replace("1", '"x"')]),
    ],
)
def test_a_grammar_allows_just_what_was_asked_for(
    markers, schema, tools, dialect, allowed, refused
):
    assert allowed_among(allowed + refused, markers, schema, tools, dialect) == allowed


def allowed_among(texts, markers, content, tools, dialect):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers)
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"] * bool(markers))
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=END_TOKEN)
    grammar = write_grammar(content, tools, dialect, tokenizer.token_to_id)
    assert LLMatcher.validate_grammar(grammar, vocabulary) == ""

    def allows(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    return [text for text in texts if allows(text)]


@pytest.mark.parametrize("markers", [[], MARKERS])
@pytest.mark.parametrize("may_think", [False, True])
def test_a_schema_starts_after_any_thinking(markers, may_think):
    texts, dialect = ["{}", "<think>hm</think>\n\n{}", "<think>{}"], Dialect(may_think=may_think)
    assert (
        allowed_among(texts, markers, {"type": "object"}, None, dialect) == texts[: 1 + may_think]
    )


@pytest.mark.parametrize("markers", [[], MARKERS])
@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
def test_tagged_arguments_are_held_to_their_schemas(markers, name):
    properties = {"text": {"type": "string"}, "unit": {"$ref": "#/$defs/unit"}}
    properties |= {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}}}
    definitions = {"unit": {"enum": ["C", "F"]}, "n": {"type": "integer"}}
    schema = {"properties": properties, "required": ["text"], "$defs": definitions}
    tools = Tools({"f": schema, "free": {}}, strict=frozenset(["f"]))
    write = TOOL_FORMATS[name].write
    full = write("f", {"text": 'a "b"\n<c>', "unit": "C", "n": [1, 2]})
    allowed = ["Hi", full, f"Sure.\n{full}\n{write('f', {'text': ''})}", write("free", {"a": 1})]
    wrong = [{}, {"text": "a", "unit": "K"}, {"text": "a", "n": ["x"]}, {"text": "a", "other": 1}]
    texts = allowed + [write("f", each) for each in wrong]
    assert allowed_among(texts, markers, None, tools, Dialect(name)) == allowed


def test_a_fault_keeps_its_cause_and_loses_the_grammar():
    grammar = write_grammar({"pattern": "(?!a)" + "b" * 400}, None, HERMES, lambda _: None)
    (sound, fault) = asyncio.run(grammar_faults('start: "a"', grammar))
    assert sound == ""
    assert "look-around" in fault
    assert "%json" not in fault


def test_tools_left_to_the_model_need_no_grammar():
    assert write_grammar(None, Tools(SCHEMAS), HERMES, lambda _: None) is None
