"""The request bodies, and the jobs that they stand for."""

import hashlib
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fields import MAX_CHOICES, MAX_LOGPROBS, Body, Document, Stops, TokenIds
from spectre_ray.api.job import Chat, Job, Json, Prompt, Tools
from spectre_ray.api.messages import Message, NamedTool, Tool, few_parts
from spectre_ray.controller.controller import Policy
from spectre_ray.engine.request import Sampling

_MAX_BIASES = 4096
_USUAL_WINDOW = 8192
_TEMPLATE_NAMES = {"messages", "tools", "self", "raise_exception", "strftime_now"}


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
        raise ValueError(f"it has over {_MAX_BIASES} entries")
    return biases


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: Document = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("type json_schema needs json_schema.schema")
        return self

    @property
    def enforced(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(Body):
    unsupported = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "stop_token_ids": ([],),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "truncate_prompt_tokens": (),
        "prompt_logprobs": (),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }

    model: str
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_few_biases),
    ] = {}
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=-(2**63), lt=2**63)
    stop: Stops = []
    min_tokens: int = Field(0, ge=0, lt=2**31)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: bool = True
    token_sources: bool = False
    cache_salt: str = Field("", max_length=1024)

    def _jobs(
        self, prompts: list[Prompt], caller: bytes, max_tokens: int | None, **options: Any
    ) -> list[Job]:
        """`caller` stands for the API key, which keeps its cached prefixes to itself."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"the prompts times n make over {MAX_CHOICES} choices", "n")
        if (alternatives := options.get("logprobs")) is not None:
            echoed = [
                len(each) for each in prompts if options.get("echo") and not isinstance(each, Chat)
            ]
            answered = _USUAL_WINDOW if max_tokens is None else max_tokens
            if (sum(echoed) + len(prompts) * answered) * self.n * (1 + alternatives) > MAX_LOGPROBS:
                raise ApiError(
                    400, f"the response could have over {MAX_LOGPROBS} logprobs", "logprobs"
                )
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise ApiError(400, f"min_tokens is above the limit of {max_tokens}", "min_tokens")
        if self.response_format.enforced is not None:
            self._allow_grammar("response_format")
        sampling = self.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        return [
            Job(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling | {"choice": choice},
                stop=tuple(self.stop),
                ignore_eos=self.ignore_eos,
                speculation=self.speculation,
                token_sources=self.token_sources,
                cache_salt=hashlib.sha256(caller + self.cache_salt.encode()).digest(),
                stream=self.stream,
                schema=self.response_format.enforced,
                **options,
            )
            for prompt in prompts
            for choice in range(self.n)
        ]

    def _allow_grammar(self, field: str) -> None:
        if self.ignore_eos or self.min_tokens:
            message = f"{field} decides where the answer ends; leave out ignore_eos and min_tokens"
            raise ApiError(400, message, field)


class Conversation(Body):
    """All that a chat's prompt is made from."""

    unsupported = {
        "chat_template": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }

    messages: Annotated[
        list[Message],
        Field(min_length=1, max_length=4096, fail_fast=True),
        BeforeValidator(few_parts),
    ]
    tools: list[Tool] = Field([], max_length=256, fail_fast=True)
    chat_template_kwargs: Document = {}

    def chat(self, callable_tools: Tools | None = None) -> Chat:
        variables = dict(self.chat_template_kwargs)
        for name in variables:
            if name in _TEMPLATE_NAMES or name.endswith("_token"):
                message = f"chat_template_kwargs cannot set {quote(name)}"
                raise ApiError(400, message, "chat_template_kwargs")
        if self.tools:
            variables["tools"] = [
                tool.model_dump(exclude={"function": {"strict"}}) for tool in self.tools
            ]
        return Chat(
            [message.for_template() for message in self.messages], variables, callable_tools
        )


class ChatRequest(GenerationRequest, Conversation):
    unsupported = {
        **GenerationRequest.unsupported,
        **Conversation.unsupported,
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "prediction": (),
        "store": (False,),
    }

    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    def jobs(self, caller: bytes) -> list[Job]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true", "top_logprobs")
        tools = self._callable_tools()
        if tools and (tools.required or tools.strict):
            self._allow_grammar("tool_choice")
        max_tokens = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return self._jobs([self.chat(tools)], caller, max_tokens, logprobs=logprobs)

    def _callable_tools(self) -> Tools | None:
        functions = [tool.function for tool in self.tools]
        is_named = isinstance(self.tool_choice, NamedTool)
        if isinstance(self.tool_choice, NamedTool):
            functions = [each for each in functions if each.name == self.tool_choice.function.name]
        required = is_named or self.tool_choice == "required"
        if required and not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
        if not functions or self.tool_choice == "none":
            return None
        return Tools(
            schemas={each.name: {"type": "object"} | each.parameters for each in functions},
            required=required,
            strict=any(each.strict for each in functions),
            parallel=self.parallel_tool_calls and not is_named,
        )


class CompletionRequest(GenerationRequest):
    unsupported = GenerationRequest.unsupported | {
        "suffix": ("",),
        "top_logprobs": (0,),
        "tools": ([],),
        "add_special_tokens": (True,),
    }

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_CHOICES, fail_fast=True)]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True)]
    )
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    def jobs(self, caller: bytes) -> list[Job]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self._jobs(prompts, caller, max_tokens, logprobs=self.logprobs, echo=self.echo)


class TokenizeText(Body):
    model: str
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    model: str


class Detokenize(Body):
    model: str
    tokens: Annotated[TokenIds, Field(max_length=1 << 20)]


class Change(BaseModel):
    """An operator's request. A misspelt key must not widen it to the whole fleet."""

    model_config = ConfigDict(extra="forbid")


class ModelChange(Change):
    model: str | None = None


class PolicyChange(Change):
    model: str
    policy: Policy | None  # null returns to the config's


class ReplicaChange(Change):
    replica: str
