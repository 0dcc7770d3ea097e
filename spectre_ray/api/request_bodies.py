"""What the bodies of all wire formats share, and the bodies of the other routes."""

import hashlib
import secrets
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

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
from spectre_ray.api.answers import Writer
from spectre_ray.api.chat_messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatToolChoice,
    Function,
    Message,
    PredictedOutput,
    Tool,
    ToolMode,
    callable_tools,
    check_arguments,
    few_parts,
)
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.field_types import (
    MAX_BIASES,
    MAX_PREDICTED_CHARACTERS,
    REFUSED,
    Body,
    Document,
    Stops,
    TokenIds,
    few_fields,
)
from spectre_ray.api.job import Chat, Job, Json, Prompt, Tools
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_TEMPLATE_NAMES = {"messages", "tools", "self", "raise_exception", "strftime_now"}
_TEMPLATE_NAMES |= {"chat_template", "continue_final_message"}  # transformers' own, not variables


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it has over {MAX_BIASES} entries")
    return biases


def _lower(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


def thinking_variables(thinks: bool) -> Json:
    """Under each name that templates read."""
    return {"enable_thinking": thinks, "thinking": thinks}


class GenerationRequest(Body):
    """The fields that every wire format takes."""

    checks_spelling = True
    params: ClassVar[Mapping[str, str]] = {}  # its own names for the fields that errors blame

    model: str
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
    stop_token_ids: TokenIds = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = Field(0, ge=0, lt=2**31)
    ignore_eos: bool = False
    stream: bool = False
    speculation: bool = True
    prediction: PredictedOutput | None = None
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    @abstractmethod
    def jobs(self, caller: bytes) -> list[Job]:
        """`caller` stands for the API key, which keeps its cached prefixes to itself."""

    @abstractmethod
    def writer(self, jobs: Sequence[Job]) -> Writer: ...

    def _jobs(
        self, prompts: list[Prompt], n: int, caller: bytes, max_tokens: int | None, **options: Any
    ) -> list[Job]:
        """`n` for each prompt. `options` are further fields of each."""
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise ApiError(400, f"min_tokens is above the limit of {max_tokens}", "min_tokens")
        samples = None if self.temperature is None else self.temperature > 0
        if self.do_sample not in (None, samples):
            message = "do_sample is not supported here; use temperature, of which 0 is greedy"
            raise ApiError(400, message, "do_sample", REFUSED)
        sampling = self.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        parts = self.prediction.content if self.prediction and self.speculation else []
        predicted = "".join(part.text for part in parts)
        if len(predicted) * len(prompts) * n > MAX_PREDICTED_CHARACTERS:
            message = (
                f"prediction times the choices makes over {MAX_PREDICTED_CHARACTERS} characters"
            )
            raise ApiError(400, message, "prediction")
        jobs = [
            Job(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling | {"choice": choice},
                stop=tuple(self.stop),
                stop_token_ids=frozenset(self.stop_token_ids),
                include_stop=self.include_stop_str_in_output,
                show_special_tokens=not self.skip_special_tokens,
                ignore_eos=self.ignore_eos,
                speculation=self.speculation,
                prediction=predicted,
                cache_salt=hashlib.sha256(caller + self.cache_salt.encode()).digest(),
                stream=self.stream,
                priority=self.priority,
                **options,
            )
            for prompt in prompts
            for choice in range(n)
        ]
        if (self.ignore_eos or self.min_tokens) and jobs[0].constrained_by:
            message = "a grammar decides where the answer ends; leave out ignore_eos and min_tokens"
            raise ApiError(400, message, jobs[0].constrained_by)
        return jobs


class Templated(Body):
    """A body that the model's chat template renders."""

    chat_template_kwargs: Document = {}

    def _chat(
        self,
        messages: list[Json],
        functions: Sequence[Function],
        tools: Tools | None,
        effort: ReasoningEffort | None,
        continues: bool = False,
        **variables: Any,
    ) -> Chat:
        for name in self.chat_template_kwargs:
            if name in _TEMPLATE_NAMES or name.endswith("_token"):
                message = f"chat_template_kwargs cannot set {quote(name)}"
                raise ApiError(400, message, "chat_template_kwargs")
        if effort:
            variables = (
                thinking_variables(effort != "none") | {"reasoning_effort": effort} | variables
            )
        variables |= self.chat_template_kwargs
        if functions:
            variables["tools"] = [
                {"type": "function", "function": each.model_dump(exclude={"strict"})}
                for each in functions
            ]
        return Chat(messages, variables, tools, continues)


class Conversation(Templated):
    """All that the prompt of a chat completion is made from."""

    refused = refusals.CONVERSATION

    messages: Annotated[
        list[Message],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(few_parts),
    ]
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message starts no new turn; leave out add_generation_prompt"
            raise ApiError(400, message, "add_generation_prompt")
        calls = (call.function for message in self.messages for call in message.tool_calls)
        check_arguments([call.arguments for call in calls], "messages")
        functions = [tool.function for tool in self.tools]
        return self._chat(
            [message.for_template() for message in self.messages],
            functions,
            callable_tools(functions, self.tool_choice, self.parallel_tool_calls),
            self.reasoning_effort,
            self.continue_final_message,
            **({"add_generation_prompt": False} if self.add_generation_prompt is False else {}),
        )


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
