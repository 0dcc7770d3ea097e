"""The request bodies, with every limit on them."""

import hashlib
import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Job
from spectre_ray.controller.controller import Policy
from spectre_ray.engine.request import Sampling

MAX_BODY_BYTES = 4 << 20


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_listed),
]


class Body(BaseModel):
    """A null means the same as leaving the field out, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Known fields that we cannot honour, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in fields and not any(_same(fields[name], value) for value in harmless):
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        return fields


def _same(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Body):
    unsupported = {
        "n": (1,),
        "best_of": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "echo": (False,),
        "suffix": ("",),
        "response_format": ({"type": "text"},),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "chat_template_kwargs": ({},),
        "modalities": (["text"],),
        "audio": (),
    }

    model: str
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=-(2**63), lt=2**63)
    stop: Stops = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: bool = True
    cache_salt: str = Field("", max_length=1024)

    def _job(self, prompt: Chat | str | list[int], max_tokens: int | None) -> Job:
        return Job(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(self.temperature, self.top_p, max(self.top_k, 0), self.seed),
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            speculation=self.speculation,
            cache_salt=hashlib.sha256(self.cache_salt.encode()).digest(),
            stream=self.stream,
        )


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    unsupported = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], Field(max_length=256, fail_fast=True), BeforeValidator(_as_parts)
    ]

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "".join(part.text for part in self.content)}


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None

    def job(self) -> Job:
        chat = Chat([message.for_template() for message in self.messages])
        return self._job(chat, self.max_completion_tokens or self.max_tokens)


class CompletionRequest(GenerationRequest):
    prompt: str | Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(fail_fast=True)]
    max_tokens: TokenCount = 16

    def job(self) -> Job:
        return self._job(self.prompt, self.max_tokens)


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
