"""The internal request: one answer that a gateway wants of a replica, in any wire format."""

from functools import cached_property
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from spectre_ray.engine.request import Output, Tenant

Json: TypeAlias = dict[str, Any]
ANY_OBJECT: Json = {"type": "object"}
ToolFormatName = Literal["hermes", "llama3", "qwen3_coder", "glm45", "mistral"]


class Tools(Struct, frozen=True, dict=True):
    """The functions that an answer may call."""

    schemas: dict[str, Json]  # of their arguments, by name
    required: bool = False
    strict: frozenset[str] = frozenset()
    parallel: bool = True

    @cached_property
    def bound(self) -> dict[str, Json]:
        """The schemas that a grammar holds calls to."""
        return {k: v for k, v in self.schemas.items() if self.required or k in self.strict}


class Chat(Struct, frozen=True):
    messages: list[Json]
    variables: Json = {}  # for the template: `tools`, and the request's own
    callable: Tools | None = None
    continues: bool = False  # the answer goes on with the last message


Prompt: TypeAlias = Chat | str | list[int]


class AdapterSource(Struct, frozen=True):
    """As a model's config lists it."""

    name: str
    source: str
    revision: str | None = None


class Job(Struct, frozen=True):
    prompt: Prompt
    max_tokens: int | None  # none takes the checkpoint's limit, or fills the model's window
    sampling: Json  # the fields of `Sampling` that the request set; the checkpoint has the rest
    adapter: AdapterSource | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False
    show_special_tokens: bool = False
    may_fill_window: bool = False  # a `max_tokens` past the window ends there, and is no error
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: bytes = b""
    stream: bool = True  # or else outputs are merged, to save their trips
    logprobs: int | None = None
    echo: bool = False
    schema: Json | None = None
    is_strict: bool = False  # a keyword of `schema` that cannot be enforced is an error
    grammar: str | None = None  # in Lark or GBNF, in place of a schema
    prediction: str = ""
    token_sources: bool = False
    tenant: Tenant = Tenant()
    priority: int = 0
    resume: list[int] = []
    weights: str = ""  # of the replica that last took it
    is_admitted: bool = False  # its request is under way, so it waits for room in a full queue

    @property
    def tools(self) -> Tools | None:
        return self.prompt.callable if isinstance(self.prompt, Chat) else None

    @property
    def constrained_by(self) -> str | None:
        """The field that makes it need a grammar, as chat completions name it."""
        if self.schema is not None:
            return "response_format"
        if self.grammar:
            return "structured_outputs"
        return "tools" if self.tools and self.tools.bound else None

    @property
    def prefix(self) -> bytes:
        """What jobs that could share cached KV are likely to have in common."""
        if isinstance(self.prompt, Chat):
            opening = "".join(str(message["content"])[:512] for message in self.prompt.messages[:2])
        else:
            opening = str(self.prompt[:512])
        return self.cache_salt + f"{self.adapter or ''}{opening[:512]}".encode()


class Unenforced(Struct, frozen=True, omit_defaults=True):
    """A keyword that an answer is not held to."""

    keyword: str
    path: str  # a JSON pointer to the schema that has it
    tool: str | None = None


class Dialect(Struct, frozen=True):
    """How to read a model's answer."""

    tool_format: ToolFormatName | None = None
    is_thinking: bool = False  # the prompt has opened <think> for it
    may_think: bool = False  # it may open <think> itself
    thought_end: int | None = None  # </think>, where that is one token
    unenforced: tuple[Unenforced, ...] = ()


class Taken(Output, frozen=True):
    """A job's first output. It says that a replica has taken the job, and needs no token."""

    dialect: Dialect = Dialect()
    replica: str = ""
    is_emulated: bool = False
    weights: str = ""  # a commit on the hub, or a folder
    hold_s: float = 0.0  # the least time between its outputs, where the engine cannot see to that
