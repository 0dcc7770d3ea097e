"""The request bodies, and the jobs that they stand for."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    RootModel,
    Tag,
    model_validator,
)

from spectre_ray.api import refusals
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fields import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_PREDICTED_CHARACTERS,
    REFUSED,
    Body,
    Document,
    Stops,
    TokenIds,
    few_fields,
    schema_only_in,
)
from spectre_ray.api.job import Chat, Job, Json, Prompt, Tools
from spectre_ray.api.keywords import schema_fault
from spectre_ray.api.messages import (
    Message,
    NamedTool,
    Prediction,
    Tool,
    check_arguments,
    few_parts,
)
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling

_USUAL_WINDOW = 8192
_TEMPLATE_NAMES = {"messages", "tools", "self", "raise_exception", "strftime_now"}
_TEMPLATE_NAMES |= {"chat_template", "continue_final_message"}  # transformers' own, not variables


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it has over {MAX_BIASES} entries")
    return biases


def _lower(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


def _check_enforceable(schemas: Iterable[Json], field: str) -> None:
    if fault := schema_fault(schemas):
        raise ApiError(400, f"{field} has {fault}", field)


class StreamOptions(Body):
    checks_spelling = True

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    refused = refusals.JSON_SCHEMA
    checks_spelling = True

    schema_: Document = Field({}, alias="schema")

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
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(Body):
    checks_spelling = True

    model: str
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    do_sample: bool | None = None  # transformers' name, which may only repeat the temperature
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
    prediction: Prediction | None = None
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
        samples = None if self.temperature is None else self.temperature > 0
        if self.do_sample not in (None, samples):
            message = "do_sample is not supported here; use temperature, of which 0 is greedy"
            raise ApiError(400, message, "do_sample", REFUSED)
        if self.response_format.enforced is not None:
            _check_enforceable(
                [self.response_format.enforced], "response_format.json_schema.schema"
            )
            self._allow_grammar("response_format")
        sampling = self.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        parts = self.prediction.content if self.prediction and self.speculation else []
        predicted = "".join(part.text for part in parts)
        if len(predicted) * len(prompts) * self.n > MAX_PREDICTED_CHARACTERS:
            message = (
                f"prediction times the choices makes over {MAX_PREDICTED_CHARACTERS} characters"
            )
            raise ApiError(400, message, "prediction")
        return [
            Job(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling | {"choice": choice},
                stop=tuple(self.stop),
                ignore_eos=self.ignore_eos,
                speculation=self.speculation,
                prediction=predicted,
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

    refused = refusals.CONVERSATION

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
        check_arguments(self.messages)
        if self.tools:
            variables["tools"] = [
                tool.model_dump(exclude={"function": {"strict"}}) for tool in self.tools
            ]
        return Chat(
            [message.for_template() for message in self.messages], variables, callable_tools
        )


class ChatRequest(GenerationRequest, Conversation):
    refused = refusals.CHAT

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
            _check_enforceable(tools.schemas.values(), "tools")
        max_tokens = min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._jobs([self.chat(tools)], caller, max_tokens, logprobs=logprobs)

    def _callable_tools(self) -> Tools | None:
        functions = [tool.function for tool in self.tools]
        by_name = {each.name: each for each in functions}
        if clash := next((each for each in functions if each != by_name[each.name]), None):
            message = f"two different tools are named {clash.name}; give each a name of its own"
            raise ApiError(400, message, "tools")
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
    refused = refusals.COMPLETION

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_CHOICES, fail_fast=True)]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True)]
    )
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    def jobs(self, caller: bytes) -> list[Job]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        limits = (self.max_completion_tokens, self.max_tokens)
        max_tokens = min((limit for limit in limits if limit is not None), default=16)
        return self._jobs(prompts, caller, max_tokens, logprobs=self.logprobs, echo=self.echo)


class TokenizeText(Body):
    model: str
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    model: str


def _kind(body: Any) -> str:
    return "Chat" if isinstance(body, dict) and body.get("messages") else "Text"


class Tokenize(RootModel[Any]):
    root: Annotated[
        Annotated[TokenizeText, Tag("Text")] | Annotated[TokenizeChat, Tag("Chat")],
        Discriminator(_kind),
    ]


class Detokenize(Body):
    model: str
    tokens: Annotated[TokenIds, Field(max_length=1 << 20)]


class Change(BaseModel):
    """An operator's request. A misspelt key must not widen it to the whole fleet."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: Any) -> Any:
        return few_fields(fields)  # as each unknown one makes an error


class ModelChange(Change):
    model: str | None = None


class PolicyChange(Change):
    model: str
    policy: Annotated[Policy | None, BeforeValidator(_lower)]  # null returns to the config's


class ReplicaChange(Change):
    replica: str
