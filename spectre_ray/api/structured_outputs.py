"""The fields that ask for structured output, in OpenAI's spelling and in vLLM's."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from llguidance import regex_to_lark
from msgspec import DecodeError, json
from pydantic import BeforeValidator, Field, model_validator

from spectre_ray.api import refusals
from spectre_ray.api.chat_messages import check_enforceable
from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import (
    MAX_SCHEMA_BYTES,
    Body,
    Document,
    GrammarText,
    schema_only_in,
)
from spectre_ray.api.job import ANY_OBJECT, Json
from spectre_ray.api.lark import literal


def _parsed(schema: Any) -> Any:
    """vLLM takes a schema as its JSON text too."""
    if isinstance(schema, str) and len(schema) <= MAX_SCHEMA_BYTES:
        with suppress(DecodeError, RecursionError):
            return json.decode(schema)
    return schema


_Schema = Annotated[Document, BeforeValidator(_parsed)]
_Choices = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=1024, fail_fast=True),
]


class JsonSchema(Body):
    refused = refusals.JSON_SCHEMA
    checks_spelling = True

    schema_: Document = Field({}, alias="schema")
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_not_the_schema_itself(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and not fields.get("schema") and fields.get("type"):
            raise ValueError(f"it has type but no schema; {refusals.SCHEMA_PLACE}")
        return schema_only_in("schema", fields, refusals.SCHEMA_PLACE)


class ResponseFormat(Body):
    refused = refusals.RESPONSE_FORMAT
    checks_spelling = True

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        has_schema = self.json_schema and "schema_" in self.json_schema.model_fields_set
        if self.type == "json_schema" and not has_schema:
            raise ValueError(
                f"type json_schema needs json_schema.schema; {refusals.SCHEMA_PLACE}, "
                "or use the type json_object"
            )
        if self.type != "json_schema" and self.json_schema and self.json_schema.schema_:
            raise ValueError(f"type {self.type} takes no schema; use the type json_schema")
        return self

    @property
    def enforced(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(Body):
    refused = refusals.STRUCTURED_OUTPUTS
    checks_spelling = True

    json_: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarText = ""
    choice: _Choices = []
    grammar: GrammarText = ""


class Structured(Body):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: GrammarText = ""
    guided_choice: _Choices = []
    guided_grammar: GrammarText = ""

    def _constraint(self) -> Json:
        """As fields of a `Job`."""
        if _FIELDS.isdisjoint(self.model_fields_set):
            return {}
        outputs, json_schema = self.structured_outputs, self.response_format.json_schema
        given: dict[str, Json | str | None] = {
            "response_format.json_schema.schema": self.response_format.enforced,
            "structured_outputs.json": outputs.json_,
            "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
            "structured_outputs.regex": _matching(outputs.regex),
            "structured_outputs.choice": _one_of(outputs.choice),
            "structured_outputs.grammar": outputs.grammar or None,
            "guided_json": self.guided_json or None,
            "guided_regex": _matching(self.guided_regex),
            "guided_choice": _one_of(self.guided_choice),
            "guided_grammar": self.guided_grammar or None,
        }
        asked = [(field, each) for field, each in given.items() if each is not None]
        if not asked:
            return {}
        field, constraint = asked[0]
        if other := next((name for name, each in asked if each != constraint), None):
            raise ApiError(400, f"{field} and {other} both shape the answer; keep one", other)
        if isinstance(constraint, str):
            return {"grammar": constraint}
        check_enforceable([constraint], field)
        return {"schema": constraint, "is_strict": bool(json_schema and json_schema.strict)}


_FIELDS = frozenset(Structured.model_fields)


def _matching(regex: str) -> str | None:
    return f"start: /{regex_to_lark(regex, '')}/" if regex else None


def _one_of(choices: list[str]) -> str | None:
    return "start: " + " | ".join(map(literal, choices)) if choices else None
