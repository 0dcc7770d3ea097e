import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.parsing import MAX_UNREADABLE_CALLS, AnswerParser
from spectre_ray.api.tool_formats import TOOL_FORMATS

TOOLS = Tools({"add": {}, "say": {}})
HERMES, LLAMA3 = Dialect("hermes"), Dialect("llama3")
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
SAY = '<tool_call>{"name": "say", "arguments": {"text": "</tool_call>"}}</tool_call>'
ADDED, SAID = ("add", {"a": 1}), ("say", {"text": "</tool_call>"})
UNKNOWN = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'


QWEN, GLM, MISTRAL = Dialect("qwen3_coder"), Dialect("glm45"), Dialect("mistral")
BARE_ADD = '{"name": "add", "arguments": {"a": 1}}'
QWEN_ADD = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
GLM_ADD = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
UNCLOSED = '<tool_call>{"name": "say", "arguments": {"text": "a}}</tool_call>'
MISPLACED = '<tool_call>{"name": "add", "args": {"a": 1}}</tool_call>'
QWEN_UNCLOSED = QWEN_ADD.replace("</parameter>", "")


def hermes(body):
    return f"<tool_call>{body}</tool_call>"


def parse(pieces, dialect, tools=TOOLS):
    parser = AnswerParser(dialect, tools)
    deltas = [delta for piece in pieces for delta in parser.feed(piece, False)]
    deltas += parser.feed("", True)
    parts = [delta.part for delta in deltas if delta.is_first]
    texts = {part: "".join(d.text for d in deltas if d.part is part) for part in parts}
    assert texts == {part: part.text for part in parser.parts}
    calls = [part for part in parts if part.kind == "call"]
    for broken in (part for part in calls if part.is_broken):
        with pytest.raises(json.JSONDecodeError):
            json.loads(broken.text)
    return (
        "".join(part.text for part in parts if part.kind == "reasoning"),
        "".join(part.text for part in parts if part.kind == "text"),
        [(part.name, json.loads(part.text)) for part in calls if not part.is_broken],
    )


@pytest.mark.parametrize("cut", [lambda text: [text], list])
@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (HERMES, " Just <b>text<", ("", " Just <b>text<", [])),
        (HERMES, "<think>hm</think>\n\nYes", ("hm", "Yes", [])),
        (HERMES, "<think>cut short</thi", ("cut short</thi", "", [])),
        (HERMES, "Use <think> tags", ("", "Use <think> tags", [])),
        (Dialect("hermes", is_thinking=True), f"hm</think>{ADD}", ("hm", "", [ADDED])),
        (HERMES, f"Sure.{ADD}\n{SAY}\n", ("", "Sure.", [ADDED, SAID])),
        (HERMES, ADD[:30], ("", ADD[:30], [])),
        (HERMES, UNKNOWN, ("", UNKNOWN, [])),
        (LLAMA3, '{"name": "add", "parameters": {"a": 1}}', ("", "", [ADDED])),
        (
            LLAMA3,
            '<|python_tag|>{"name": "add", "parameters": {"a": 1}}; {"name": "say"}',
            ("", "", [ADDED, ("say", {})]),
        ),
        (LLAMA3, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (LLAMA3, "Use {braces}", ("", "Use {braces}", [])),
        (LLAMA3, ' {"a": {"name": "add"}}', ("", ' {"a": {"name": "add"}}', [])),
        (LLAMA3, '{"name": 1}; ' + BARE_ADD, ("", '{"name": 1}', [ADDED])),
        (HERMES, MISPLACED + ADD, ("", MISPLACED, [ADDED])),
        (HERMES, hermes('{"type": "function", "name": "say"}'), ("", "", [("say", {})])),
        (LLAMA3, '{"name": "add", "a": 1}', ("", '{"name": "add", "a": 1}', [])),
        (HERMES, f"\n{ADD}", ("", "", [ADDED])),
        (HERMES, hermes("{oops}") + ADD, ("", hermes("{oops}"), [ADDED])),
        (HERMES, UNCLOSED + ADD + SAY, ("", UNCLOSED, [ADDED, SAID])),
        (HERMES, UNKNOWN + ADD, ("", UNKNOWN, [ADDED])),
        (HERMES, hermes(BARE_ADD[:-1]) + hermes(BARE_ADD + "}"), ("", "", [ADDED, ADDED])),
        (HERMES, ADD.removesuffix("</tool_call>"), ("", "", [ADDED])),
        (HERMES, hermes('{"arguments": {"a": 1}, "name": "add"}'), ("", "", [ADDED])),
        (HERMES, hermes(r'{"name": "add", "arguments": "{\"a\": 1}"}'), ("", "", [ADDED])),
        (
            HERMES,
            hermes('{"name": "say", "arguments": {"text": "a\nb \\d \\ud83d\\ude42 \\ud83d"}}'),
            ("", "", [("say", {"text": "a\nb \\d 🙂 \\ud83d"})]),
        ),
        (QWEN, f"Sure.\n{QWEN_ADD}\n{QWEN_ADD}", ("", "Sure.\n", [ADDED, ADDED])),
        (QWEN, QWEN_UNCLOSED + QWEN_ADD, ("", QWEN_UNCLOSED, [ADDED])),
        (GLM, f"\n<think>hm</think>\n{GLM_ADD}{hermes('say')}", ("hm", "", [ADDED, ("say", {})])),
        (GLM, hermes("other") + GLM_ADD, ("", hermes("other"), [ADDED])),
        (MISTRAL, f"[TOOL_CALLS] [{BARE_ADD}, {BARE_ADD}]", ("", "", [ADDED, ADDED])),
        (MISTRAL, f"[TOOL_CALLS][{{oops}}, {BARE_ADD}]", ("", "[TOOL_CALLS][{oops}", [ADDED])),
        (MISTRAL, 'So[TOOL_CALLS]add[ARGS]{"a":1}' * 2, ("", "SoSo", [ADDED, ADDED])),
        (MISTRAL, '[TOOL_CALLS]add[CALL_ID]a12345678[ARGS]{"a": 1}', ("", "", [ADDED])),
    ],
)
def test_an_answer_is_split_into_reasoning_content_and_calls(dialect, text, expected, cut):
    assert parse(cut(text), dialect) == expected


def test_without_tools_a_call_is_content():
    assert parse([ADD], HERMES, None) == ("", ADD, [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert parse([ADD, SAY], HERMES, Tools(TOOLS.schemas, parallel=False)) == ("", "", [ADDED])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_content_and_arguments_stream_as_they_are_written(name):
    tools = Tools({"say": {"properties": {"text": {"type": "string"}}}})
    (said,) = AnswerParser(Dialect(name), tools).feed("Hello", False)
    begun = TOOL_FORMATS[name].write("say", {"text": "Hello, world"}).partition(", world")[0]
    (called,) = AnswerParser(Dialect(name), tools).feed(begun, False)
    assert (said.text, called.part.name, called.text) == ("Hello", "say", '{"text": "Hello')


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' "a"\n', ' "a"\n'),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a"]', ["a"]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "string", "pattern": "1+"}, "11", "11"),
        ({"type": "string", "minLength": 1}, '"a\\n"', '"a\\n"'),
        ({"$ref": "#/$defs/maybe/anyOf/0"}, "12", "12"),
        ({"$ref": "#/$defs/maybe/anyOf/2"}, "12", 12),
        ({"type": [{}], "anyOf": 1, "enum": 2}, "a", "a"),
    ],
)
def test_a_tagged_argument_has_the_type_of_its_schema(schema, text, value):
    maybe = {"anyOf": [{"type": "string"}, {"type": "null"}]}  # zod points into such lists
    definitions = {"digit": {"enum": ["1", "2"]}, "maybe": maybe}
    tools = Tools({"f": {"properties": {"a": schema}, "$defs": definitions}})
    for dialect in (QWEN, GLM):
        written = TOOL_FORMATS[dialect.tool_format].write("f", {"a": text})
        assert parse(written, dialect, tools)[2] == [("f", {"a": value})]


def test_a_tagged_string_is_unquoted_where_a_grammar_has_quoted_it():
    schemas = {"f": {"properties": {"a": {"type": "string", "pattern": "1+"}}}}
    written = TOOL_FORMATS["qwen3_coder"].write("f", {"a": '"11"'})
    for tools in (Tools(schemas, required=True), Tools(schemas, strict=frozenset("f"))):
        assert parse(written, QWEN, tools)[2] == [("f", {"a": "11"})]


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/node", "$defs": {"node": {"properties": {"a": {"type": "string"}}}}},
        {"anyOf": [{"properties": {"b": {}}}, {"properties": {"a": {"type": "string"}}}]},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_a_tagged_argument_finds_its_type_outside_the_tools_own_properties(schema):
    written = TOOL_FORMATS["qwen3_coder"].write("f", {"a": "1.10"})
    assert parse(written, QWEN, Tools({"f": schema}))[2] == [("f", {"a": "1.10"})]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from(list(TOOL_FORMATS)), st.text(), st.lists(VALUES, max_size=3))
def test_each_format_reads_what_it_writes(name, text, values):
    tool_format, arguments = TOOL_FORMATS[name], {"text": text, "values": values}
    written = tool_format.separator.join([tool_format.write("f", arguments)] * 2)
    tools = Tools({"f": {"properties": {"text": {"type": "string"}}}})
    assert parse(written, Dialect(name), tools) == ("", "", [("f", arguments)] * 2)


def test_after_many_unreadable_calls_the_rest_is_text():
    for count, calls in ((MAX_UNREADABLE_CALLS - 1, [ADDED]), (MAX_UNREADABLE_CALLS, [])):
        assert parse([UNKNOWN * count + ADD], HERMES)[2] == calls


PARTS = [ADD, SAY, UNCLOSED, BARE_ADD, QWEN_ADD, QWEN_UNCLOSED, GLM_ADD, "[TOOL_CALLS]"]
PARTS += ["<think>", "</think>", "<tool_call>", "</tool_call>", *'<{}[]";, \nx']


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PARTS), max_size=8), st.sampled_from(list(TOOL_FORMATS)))
def test_the_result_does_not_depend_on_how_the_text_is_cut(parts, name):
    text, dialect = "".join(parts), Dialect(name)
    assert parse([text], dialect) == parse(parts, dialect) == parse(list(text), dialect)
