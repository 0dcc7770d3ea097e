"""Anthropic's Messages."""

from collections.abc import Collection, Container, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Raw
from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spectre_ray.api import refusals
from spectre_ray.api.answers import PartWriter, Writer, named_event
from spectre_ray.api.chat_messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    Function,
    Name,
    ToolChoice,
    ToolMode,
    as_parts,
    callable_tools,
    check_enforceable,
    few_parts,
)
from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import Body, Document, Stops, TokenLimit, Typed, shallow
from spectre_ray.api.job import Chat, Job, Json
from spectre_ray.api.parsing import Delta, Part
from spectre_ray.api.request_bodies import (
    GenerationRequest,
    ReasoningEffort,
    Templated,
    thinking_variables,
)
from spectre_ray.api.wire.transcript import Transcript

_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Typed):
    types = {
        "text": ("text",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
        "thinking": ("thinking",),
        "redacted_thinking": (),
    }

    text: str = ""
    thinking: str = ""
    id: str = ""
    name: Name = ""
    input: Annotated[Json, AfterValidator(shallow)] = {}
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False

    def add_to(self, transcript: Transcript, role: str) -> None:
        if self.type == "text":
            transcript.say(role, self.text)
        elif self.type == "tool_use":
            transcript.call(self.id, self.name, self.input)
        elif self.type == "tool_result":
            text = "\n".join(part.text for part in self.content)
            transcript.result(self.tool_use_id, "Error: " * self.is_error + text)
        else:
            transcript.think(self.thinking)


class InputMessage(Body):
    refused = refusals.ANTHROPIC_TURN

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(as_parts)]

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        for block in self.content:
            owner = {"text": self.role, "tool_result": "user"}.get(block.type, "assistant")
            if owner != self.role:
                raise ValueError(f"a {block.type} block needs the role {owner}")
        return self


class ClientTool(Typed):
    refused = refusals.ANTHROPIC_TOOL
    types = {"custom": ()}  # the others run on Anthropic's side, or have schemas that only it knows

    type: str = Field("custom", strict=True)
    name: Name
    description: str = ""
    input_schema: Document
    strict: bool = False
    eager_input_streaming: bool = False

    def function(self) -> Function:
        return Function.model_construct(parameters=self.input_schema, **dict(self))


class ToolUseChoice(ToolChoice):
    types = {"auto": (), "any": (), "none": (), "tool": ("name",)}

    name: Name = ""
    disable_parallel_tool_use: bool = False

    @property
    def forced(self) -> str | None:
        return self.name if self.type == "tool" else None

    @property
    def allowed(self) -> tuple[ToolMode, Collection[str] | None]:
        return _MODES[self.type], None


class Thinking(Typed):
    types = dict.fromkeys(("enabled", "disabled", "adaptive", "between_tools"), ())


class OutputFormat(Typed):
    types = {"json_schema": ()}

    schema_: Document = Field(alias="schema")


class OutputConfig(Body):
    checks_spelling = True

    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


def _few_blocks(turns: Any) -> Any:
    """Those within a tool's result count too."""
    if isinstance(few_parts(turns), list):
        contents = (each.get("content") for each in turns if isinstance(each, dict))
        few_parts([block for each in contents if isinstance(each, list) for block in each])
    return turns


class MessagesPrompt(Templated):
    """All that the prompt is made from, which is what `count_tokens` takes."""

    refused = refusals.ANTHROPIC

    model: str
    messages: Annotated[
        list[InputMessage],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_few_blocks),
    ]
    system: Content = []
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Chat:
        transcript = Transcript()
        for part in self.system:
            if part.text:
                transcript.say("system", part.text)
        for turn in self.messages:
            for block in turn.content:
                block.add_to(transcript, turn.role)
        if not (messages := transcript.messages()):
            raise ApiError(400, "messages has no content", "messages")
        functions = [tool.function() for tool in self.tools]
        choice, effort = self.tool_choice, self.output_config.effort
        tools = callable_tools(functions, choice, not choice.disable_parallel_tool_use)
        thinks = thinking_variables(self.thinking.type != "disabled")
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return self._chat(messages, functions, tools, effort, is_prefilled, **thinks)


class MessagesRequest(MessagesPrompt, GenerationRequest):
    max_tokens: TokenLimit
    stop_sequences: Stops = []
    speed: str = ""  # a hint, and no misspelling of seed

    def jobs(self, caller: bytes) -> list[Job]:
        schema = self.output_config.format.schema_ if self.output_config.format else None
        check_enforceable([schema or {}], "output_config.format.schema")
        (job,) = self._jobs([self.chat()], 1, caller, self.max_tokens, schema=schema)
        return [replace(job, stop=(*job.stop, *self.stop_sequences), may_fill_window=True)]

    def writer(self, jobs: Sequence[Job]) -> Writer:
        # The SDK would take the start of a broken call for its whole input, and run the tool.
        buffered = {tool.name for tool in self.tools if not tool.eager_input_streaming}
        return _MessageWriter(self.model, jobs, buffered)


class _MessageWriter(PartWriter):
    def __init__(self, model: str, jobs: Sequence[Job], buffered: Container[str]) -> None:
        super().__init__("msg_", jobs, buffered)
        self._head = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def body(self) -> Json:
        content = [_block(part, part.text) for part in self.answer.parts]
        return self._message(content) | self._stop() | {"speculation": self.speculation()}

    def chunk(self, index: int, deltas: list[Delta]) -> bytes:
        """A ping keeps the connection from timing out while a long call is buffered."""
        return super().chunk(index, deltas) or named_event("ping", {})

    def start(self) -> bytes:
        return named_event("message_start", {"message": self._message([])})

    def open(self, part: Part) -> bytes:
        block = _block(part, "")
        return named_event("content_block_start", {"index": self.position, "content_block": block})

    def extend(self, part: Part, text: str) -> bytes:
        kind, field = _DELTAS[part.kind]
        delta = {"type": kind, field: text}
        return named_event("content_block_delta", {"index": self.position, "delta": delta})

    def close(self, part: Part) -> bytes:
        return named_event("content_block_stop", {"index": self.position})

    def ending(self, error: ApiError | None) -> bytes:
        if error:
            return named_event("error", error.anthropic_body)
        totals = {"delta": self._stop(), "usage": self._usage(), "speculation": self.speculation()}
        return named_event("message_delta", totals) + named_event("message_stop", {})

    def _message(self, content: list[Json]) -> Json:
        state = {"content": content, "stop_reason": None, "stop_sequence": None}
        return self._head | state | {"usage": self._usage()} | self.labels | self.notes

    def _usage(self) -> Json:
        usage = self.answer.last.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.answer.reasoning_tokens},
        }

    def _stop(self) -> Json:
        answer, last = self.answer, self.answer.last
        if last.finish_reason == "length":
            is_at_limit = last.usage.completion_tokens == answer.job.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif answer.has_called:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason in answer.job.stop else "end_turn"
        sequence = last.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        call = {"id": part.call_id, "name": part.name, "input": Raw(text or "{}")}
        return {"type": "tool_use"} | call
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
