import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.parsing import AnswerParser

TOOLS = Tools({"add": {}, "say": {}})
HERMES, LLAMA3 = Dialect("hermes"), Dialect("llama3")
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
SAY = '<tool_call>{"name": "say", "arguments": {"text": "</tool_call>"}}</tool_call>'
ADDED, SAID = ("add", {"a": 1}), ("say", {"text": "</tool_call>"})
UNKNOWN = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'


def parse(pieces, dialect, tools=TOOLS):
    parser = AnswerParser(dialect, tools)
    deltas = [parser.feed(piece, final=False) for piece in pieces] + [parser.feed("", final=True)]
    calls = [call["function"] for delta in deltas for call in delta.calls]
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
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
    ],
)
def test_an_answer_is_split_into_reasoning_content_and_calls(dialect, text, expected, cut):
    assert parse(cut(text), dialect) == expected


def test_without_tools_a_call_is_content():
    assert parse([ADD], HERMES, None) == ("", ADD, [])


def test_only_the_first_call_is_kept_when_parallel_calls_are_off():
    assert parse([ADD, SAY], HERMES, Tools(TOOLS.schemas, parallel=False)) == ("", "", [ADDED])


def test_content_streams_without_waiting_for_the_end():
    for dialect in (HERMES, LLAMA3):
        assert AnswerParser(dialect, TOOLS).feed("Hello", final=False).content == "Hello"


PARTS = [
    ADD,
    SAY,
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<",
    "{",
    "}",
    " ",
    "\n",
    "x",
]


@given(st.lists(st.sampled_from(PARTS), max_size=8), st.sampled_from([HERMES, LLAMA3]))
def test_the_result_does_not_depend_on_how_the_text_is_cut(parts, dialect):
    text = "".join(parts)
    assert parse([text], dialect) == parse(parts, dialect) == parse(list(text), dialect)
