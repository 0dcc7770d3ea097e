"""What each grammar lets a model write, with its markers as one token each or as plain text."""

import asyncio

import pytest
from llguidance import LLMatcher, LLTokenizer

from spectre_ray.api.grammar_check import grammar_fault
from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Dialect, Tools
from tests.support.checkpoints import END_TOKEN, byte_tokenizer

NUMBER = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
SCHEMAS = {"add": NUMBER | {"$defs": {"n": {"type": "integer"}}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
BARE_CALL = '{"name": "add", "parameters": {"a": 1}}'
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"]
HERMES, LLAMA3, THINKING = Dialect("hermes"), Dialect("llama3"), Dialect("hermes", True)
REQUIRED, STRICT = Tools(SCHEMAS, required=True), Tools(SCHEMAS, strict=True)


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
        (None, REQUIRED, LLAMA3, [BARE_CALL], ["Hi", BARE_CALL.replace("add", "sub")]),
        (None, STRICT, LLAMA3, ["Hi", BARE_CALL], [BARE_CALL.replace("1", '"x"')]),
    ],
)
def test_a_grammar_allows_just_what_was_asked_for(
    markers, schema, tools, dialect, allowed, refused
):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers)
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=END_TOKEN)
    grammar = write_grammar(schema, tools, dialect, tokenizer.token_to_id)
    assert asyncio.run(grammar_fault(grammar)) == ""

    def allows(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    assert [text for text in allowed + refused if allows(text)] == allowed


def test_a_model_with_a_think_token_may_think_before_its_json():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKERS)
    grammar = write_grammar({"type": "object"}, None, HERMES, tokenizer.token_to_id)
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=END_TOKEN), grammar)
    assert matcher.consume_tokens(tokenizer.encode("<think>hm</think>\n\n{}").ids)
    assert matcher.is_accepting()


def test_tools_left_to_the_model_need_no_grammar():
    assert write_grammar(None, Tools(SCHEMAS), HERMES, lambda _: None) is None
