"""A chat's messages and tools, as clients send them and as templates want them."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import json
from pydantic import BeforeValidator, Field, model_validator

from spectre_ray.api import refusals
from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import Body, Document, Typed, schema_only_in, shallow
from spectre_ray.api.job import Json, Tools
from spectre_ray.api.json_limits import MAX_VALUES, have_too_many_values
from spectre_ray.api.json_schema import schema_fault

MAX_MESSAGES = 4096
MAX_PARTS = 8192
MAX_TOOLS = 256

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]
NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


def few_parts(messages: Any) -> Any:
    """Counted before they are validated, which takes the gateway microseconds for each."""
    if isinstance(messages, list):
        fields = (value for each in messages if isinstance(each, dict) for value in each.values())
        if sum(len(value) for value in fields if isinstance(value, list)) > MAX_PARTS:
            raise ValueError(f"they have over {MAX_PARTS} content parts and tool calls")
    return messages


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Typed):
    types = {"text": ("text",)}

    text: str = ""


Content = Annotated[
    list[TextPart], Field(max_length=256, fail_fast=True), BeforeValidator(as_parts)
]


class PredictedOutput(Body):
    checks_spelling = True

    type: Literal["content"] = "content"
    content: Content


class Call(Body):
    name: Name
    arguments: str = "{}"

    def for_template(self) -> Json:
        """Templates expect the arguments parsed, where they do parse."""
        try:
            arguments = json.decode(self.arguments or "{}")  # which refuses half a surrogate pair
            return {"name": self.name, "arguments": shallow({"": arguments})[""]}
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
    reasoning: Any = None  # the newer name. Some clients keep an object of their own in it.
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
        for field in ("name", "tool_call_id"):
            if (value := getattr(self, field)) is not None:
                message[field] = value
        if isinstance(reasoning := self.reasoning_content or self.reasoning, str):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        message["content"] = "".join(part.text for part in self.content)
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": call.type, "function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return message


def check_arguments(arguments: Sequence[str], field: str) -> None:
    """They are text in the body, so its own limit has not counted their values."""
    if have_too_many_values(arguments):
        message = f"the arguments of the tool calls have over {MAX_VALUES} JSON values in all"
        raise ApiError(400, message, field)


class Function(Body):
    refused = refusals.FUNCTION

    name: Name
    description: str = ""
    parameters: Document = NO_PARAMETERS
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_no_schema_elsewhere(cls, fields: Any) -> Any:
        return schema_only_in("parameters", fields, refusals.TOOL_PLACE)


class Tool(Typed):
    refused = refusals.TOOL
    types = {"function": ()}

    function: Function


class FunctionName(Body):
    name: Name


class NamedTool(Typed):
    types = {"function": ()}

    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolChoice(Typed):
    """In any wire format. It forces one call of a function, or else says which may be called."""

    @property
    @abstractmethod
    def forced(self) -> str | None: ...

    @property
    @abstractmethod
    def allowed(self) -> tuple[ToolMode, Collection[str] | None]:
        """The mode, and the names unless all of them will do."""


class ChatToolChoice(ToolChoice):
    types = {"function": ("function",), "allowed_tools": ("allowed_tools",)}

    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def forced(self) -> str | None:
        return self.function.name if self.function and not self.allowed_tools else None

    @property
    def allowed(self) -> tuple[ToolMode, Collection[str] | None]:
        assert self.allowed_tools
        return self.allowed_tools.mode, {each.function.name for each in self.allowed_tools.tools}


def callable_tools(
    functions: Sequence[Function], choice: ToolMode | ToolChoice, parallel: bool
) -> Tools | None:
    names: Collection[str] | None
    if isinstance(choice, str):
        mode, names = choice, None
    elif forced := choice.forced:
        mode, names, parallel = "required", [forced], False
    else:
        mode, names = choice.allowed
    by_name = {each.name: each for each in functions}
    if clash := next((each for each in functions if each != by_name[each.name]), None):
        message = f"two different tools are named {clash.name}; give each a name of its own"
        raise ApiError(400, message, "tools")
    chosen = {name: each for name, each in by_name.items() if names is None or name in names}
    if len(chosen) < len(set(names or ())) or (mode == "required" and not chosen):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    if not chosen or mode == "none":
        return None
    tools = Tools(
        schemas={name: {"type": "object"} | each.parameters for name, each in chosen.items()},
        required=mode == "required",
        strict=frozenset(name for name, each in chosen.items() if each.strict),
        parallel=parallel,
    )
    check_enforceable(tools.bound.values(), "tools")
    return tools


def check_enforceable(schemas: Iterable[Json], field: str) -> None:
    if fault := schema_fault(schemas):
        raise ApiError(400, f"{field} has {fault}", field)
