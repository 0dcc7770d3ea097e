"""OpenAI's Responses, with no stored state."""

import time
from collections.abc import Collection, Sequence
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from spectre_ray.api import refusals
from spectre_ray.api.answers import PartWriter, Writer, named_event
from spectre_ray.api.chat_messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_PARAMETERS,
    Call,
    Function,
    Name,
    TextPart,
    ToolChoice,
    ToolMode,
    as_parts,
    callable_tools,
    check_arguments,
    check_enforceable,
    few_parts,
)
from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import REFUSED, Body, Document, TokenLimit, Typed
from spectre_ray.api.job import ANY_OBJECT, Job, Json
from spectre_ray.api.parsing import Part
from spectre_ray.api.request_bodies import GenerationRequest, ReasoningEffort, Templated
from spectre_ray.api.wire.transcript import Transcript

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class InputText(TextPart):
    types = dict.fromkeys(_TEXT_TYPES, ("text",))


_Texts = Annotated[
    list[InputText], Field(max_length=256, fail_fast=True), BeforeValidator(as_parts)
]


class Item(Typed):
    refused = refusals.RESPONSES_ITEM
    types = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name"),
        "function_call_output": ("call_id", "output"),
        "reasoning": (),
    }

    type: str = Field("message", strict=True)
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: _Texts = []
    summary: _Texts = []
    call_id: str = ""
    name: Name = ""
    arguments: str = "{}"
    output: _Texts = []

    def add_to(self, transcript: Transcript) -> None:
        if self.type == "message":
            transcript.say(self.role, _joined(self.content))
        elif self.type == "reasoning":
            transcript.think(_joined(self.content or self.summary))
        elif self.type == "function_call":
            call = Call(name=self.name, arguments=self.arguments)
            transcript.call(self.call_id, **call.for_template())
        else:
            transcript.result(self.call_id, _joined(self.output))


class FunctionTool(Typed):
    refused = refusals.RESPONSES_TOOL
    types = {"function": ()}

    name: Name
    description: str = ""
    parameters: Document = NO_PARAMETERS
    strict: bool = False


class NamedFunction(Typed):
    types = {"function": ()}

    name: Name


class FunctionChoice(ToolChoice):
    types = {"function": ("name",), "allowed_tools": ("tools",)}

    name: Name = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedFunction] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def forced(self) -> str | None:
        return self.name if self.type == "function" else None

    @property
    def allowed(self) -> tuple[ToolMode, Collection[str] | None]:
        return self.mode, {tool.name for tool in self.tools}


class TextFormat(Typed):
    refused = refusals.RESPONSES_FORMAT
    types = {"text": (), "json_object": (), "json_schema": ("schema_",)}

    name: str = "response"
    schema_: Document | None = Field(None, alias="schema")
    strict: bool = False


class TextOptions(Body):
    checks_spelling = True

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Body):
    effort: ReasoningEffort | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else few_parts(given)


class ResponsesRequest(GenerationRequest, Templated):
    refused = refusals.RESPONSES
    params = {"messages": "input", "response_format": "text.format"}

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], max_length=64, fail_fast=True)
    metadata: Document = {}

    def jobs(self, caller: bytes) -> list[Job]:
        if "message.output_text.logprobs" in self.include:
            message = "logprobs are not supported here; use /v1/chat/completions"
            raise ApiError(400, message, "include", REFUSED)
        text_format = self.text.format
        if (schema := text_format.schema_) and text_format.type != "json_schema":
            message = f"the type {text_format.type} takes no schema; use the type json_schema"
            raise ApiError(400, message, "text.format")
        check_enforceable([schema or {}], "text.format.schema")
        schema = {"text": None, "json_object": ANY_OBJECT}.get(text_format.type, schema)
        functions = [Function.model_construct(**dict(tool)) for tool in self.tools]
        tools = callable_tools(functions, self.tool_choice, self.parallel_tool_calls)
        limit = self.max_output_tokens
        chat = self._chat(self._messages(), functions, tools, self.reasoning.effort)
        return self._jobs([chat], 1, caller, limit, schema=schema, is_strict=text_format.strict)

    def writer(self, jobs: Sequence[Job]) -> Writer:
        return _ResponseWriter(self, jobs)

    def _messages(self) -> list[Json]:
        check_arguments([item.arguments for item in self.input], "input")
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            item.add_to(transcript)
        if not (messages := transcript.messages()):
            raise ApiError(400, "input has no message", "input")
        return messages


class _ResponseWriter(PartWriter):
    def __init__(self, request: ResponsesRequest, jobs: Sequence[Job]) -> None:
        super().__init__("resp_", jobs)
        self._numbers = count()
        echoed = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "tools"}
        echoed |= {"parallel_tool_calls", "reasoning", "metadata"}
        chosen = request.model_dump(
            include={"text", "tool_choice"}, by_alias=True, exclude_unset=True
        )
        if request.text.format.type == "json_schema":
            chosen["text"]["format"]["name"] = request.text.format.name
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "tool_choice": "auto",
            "text": {"format": {"type": "text"}},
            **request.model_dump(include=echoed),
            **chosen,
        }

    def body(self) -> Json:
        usage, is_cut = self.answer.last.usage, self.answer.last.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(*each) for each in enumerate(self.answer.parts)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.answer.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "speculation": self.speculation(),
        }

    def start(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(each, response=response) for each in ("created", "in_progress"))

    def open(self, part: Part) -> bytes:
        empty: Json = {"arguments": ""} if part.kind == "call" else {"content": []}
        item = self._item(self.position, part) | empty | {"status": "in_progress"}
        added = self._event("output_item.added", output_index=self.position, item=item)
        if part.kind == "call":
            return added
        return added + self._about(part, "content_part.added", part=_content(part, ""))

    def extend(self, part: Part, text: str) -> bytes:
        return self._about(part, f"{_EVENTS[part.kind]}.delta", delta=text)

    def close(self, part: Part) -> bytes:
        done, text = f"{_EVENTS[part.kind]}.done", part.text
        if part.kind == "call":
            events = self._about(part, done, name=part.name, arguments=text)
        else:
            events = self._about(part, done, text=text)
            events += self._about(part, "content_part.done", part=_content(part, text))
        item = self._item(self.position, part)
        return events + self._event("output_item.done", output_index=self.position, item=item)

    def ending(self, error: ApiError | None) -> bytes:
        if error is None:
            response = self.body()
            return self._event(response["status"], response=response)
        # Clients watch for one of these events or the other, and the SDK raises on the key `error`.
        cause = {"code": error.code, "message": error.message, "param": error.param}
        first = named_event("error", cause | error.body | {"sequence_number": next(self._numbers)})
        failure = {"error": {"code": "server_error", "message": error.message}}
        return first + self._event("failed", response=self._response("failed") | failure)

    def _response(self, status: str) -> Json:
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._head | {"status": status} | empty | self.labels | self.notes

    def _item(self, position: int, part: Part) -> Json:
        is_cut = self.answer.last.finish_reason == "length" and part is self.answer.parts[-1]
        is_whole = not part.is_broken and (part.kind == "call" or not is_cut)
        status = "completed" if is_whole else "incomplete"
        item: Json = {"id": self._item_id(position, part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_content(part, part.text)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _item_id(self, position: int, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}{self.id.removeprefix('resp')}{position}"

    def _about(self, part: Part, kind: str, /, **fields: Any) -> bytes:
        """An event about the open part."""
        if part.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        item_id = self._item_id(self.position, part)
        return self._event(kind, item_id=item_id, output_index=self.position, **fields)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", fields | {"sequence_number": next(self._numbers)})


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _joined(parts: list[InputText]) -> str:
    return "".join(part.text for part in parts)
