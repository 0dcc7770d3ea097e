"""Schemas as pydantic and zod write them."""

from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from tests.api.test_routes import events
from tests.api.test_tools import chat, tool


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def with_field(field):
    """An object with the field `a`, which is a type or a schema, and an integer `n`."""
    if not isinstance(field, dict):
        return create_model("Thing", a=(field, ...), n=(int, ...)).model_json_schema()
    return {"type": "object", "properties": {"a": field, "n": {"type": "integer"}}}


def answer(model, schema, text, stream=False, **strict):
    model.script = text
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, **strict}}
    return chat(model, response_format=response_format, stream=stream)


@pytest.mark.parametrize(
    ("field", "value", "keyword"),
    [
        (set[int], "[1]", "uniqueItems"),
        (Path, '"a"', "format"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", "oneOf"),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, "{}", "propertyNames"),
        ({"type": "string", "pattern": "^(?!b).*$"}, '"a"', "pattern"),
        ({"not": {"type": "string", "format": "path"}}, "1", "not"),
        (
            {"patternProperties": {"^a": {}, "^ab": {}}, "additionalProperties": False},
            '{"ab": 1}',
            "patternProperties",
        ),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(model, field, value, keyword):
    schema, text = with_field(field), f'{{"a": {value}, "n": 1}}'

    served = answer(model, schema, text).json()
    refused = answer(model, schema, text, strict=True)

    assert served["choices"][0]["message"]["content"] == text
    assert served["unenforced"] == [{"keyword": keyword, "path": "#/properties/a"}]
    assert answer(model, schema, f'{{"a": {value}, "n": "x"}}').is_error  # the rest is enforced
    assert refused.status_code == 400
    assert f"{keyword} at '#/properties/a'" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "right", "wrong"),
    [
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "dog"}', '{"kind": "cow"}'),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"b": 1}', "1"),
        ({"type": "array", "uniqueItems": False, "items": {"pattern": "^a"}}, '["a"]', '["b"]'),
    ],
)
def test_what_can_be_enforced_in_other_words_is_strict(model, field, right, wrong):
    schema = with_field(field)
    served = answer(model, schema, f'{{"a": {right}, "n": 1}}', strict=True)
    assert (served.status_code, "unenforced" in served.json()) == (200, False)
    assert answer(model, schema, f'{{"a": {wrong}, "n": 1}}', strict=True).is_error


def test_a_stream_names_the_keywords_once(model):
    chunks = events(answer(model, with_field(set[int]), '{"a": [], "n": 1}', stream=True))
    assert [index for index, chunk in enumerate(chunks) if "unenforced" in chunk] == [0]


def test_a_forced_tool_is_a_best_effort_too(model):
    model.script = '<tool_call>\n{"name": "f", "arguments": {"a": [], "n": 1}}\n</tool_call>'
    response = chat(model, tools=[tool("f", with_field(set[int]))], tool_choice="required")
    assert response.json()["unenforced"] == [
        {"keyword": "uniqueItems", "path": "#/properties/a", "tool": "f"}
    ]


def test_a_schema_that_no_effort_can_serve_is_refused_with_the_cause(model):
    error = answer(model, {"$ref": "#/$defs/missing"}, "1").json()["error"]
    assert (error["param"], "missing" in error["message"]) == ("response_format", True)
