"""A chat's messages and tools, as clients send them and as templates want them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from spectre_ray.api import refusals
from spectre_ray.api.errors import ApiError
from spectre_ray.api.fields import Body, Document, bounded, schema_only_in
from spectre_ray.api.job import Json
from spectre_ray.api.json_values import MAX_VALUES, have_too_many_values

MAX_PARTS = 8192

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


def few_parts(messages: Any) -> Any:
    """Counted before they are validated, which takes the gateway microseconds for each."""
    if isinstance(messages, list):
        fields = (value for each in messages if isinstance(each, dict) for value in each.values())
        if sum(len(value) for value in fields if isinstance(value, list)) > MAX_PARTS:
            raise ValueError(f"they have over {MAX_PARTS} content parts and tool calls")
    return messages


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Body):
    type: Literal["text"]
    text: str


Content = Annotated[
    list[TextPart], Field(max_length=256, fail_fast=True), BeforeValidator(_as_parts)
]


class Prediction(Body):
    checks_spelling = True

    type: Literal["content"] = "content"
    content: Content


class Call(Body):
    name: Name
    arguments: str = "{}"

    def for_template(self) -> Json:
        """Templates expect the arguments parsed, where they do parse."""
        try:
            arguments = json.loads(self.arguments or "{}")
            return {"name": self.name, "arguments": bounded({"": arguments})[""]}
        except (ValueError, RecursionError):
            return {"name": self.name, "arguments": self.arguments}


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Message(Body):
    refused = refusals.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=128, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message has tool_calls; give it the role assistant")
        return self

    def for_template(self) -> Json:
        message: Json = {"role": "system" if self.role == "developer" else self.role}
        for field in ("name", "reasoning_content", "tool_call_id"):
            if (value := getattr(self, field)) is not None:
                message[field] = value
        message["content"] = "".join(part.text for part in self.content)
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": call.type, "function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return message


def check_arguments(messages: list[Message]) -> None:
    """They are text in the body, so its own limit has not counted their values."""
    calls = (call for message in messages for call in message.tool_calls)
    if have_too_many_values([call.function.arguments for call in calls]):
        message = f"the arguments of the tool calls have over {MAX_VALUES} JSON values in all"
        raise ApiError(400, message, "messages")


class Function(Body):
    refused = refusals.FUNCTION

    name: Name
    description: str = ""
    parameters: Document = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_no_schema_elsewhere(cls, fields: Any) -> Any:
        return schema_only_in("parameters", fields, refusals.TOOL_PLACE)


class Tool(Body):
    refused = refusals.TOOL

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName
