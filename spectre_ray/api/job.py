"""One answer that the gateway wants of a replica, before any tokenising."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from spectre_ray.engine.request import Output

Json: TypeAlias = dict[str, Any]
ToolFormat = Literal["hermes", "llama3"]


class Tools(Struct, frozen=True):
    """The functions that an answer may call."""

    schemas: dict[str, Json]  # of their arguments, by name
    required: bool = False
    strict: bool = False
    parallel: bool = True


class Chat(Struct, frozen=True):
    messages: list[Json]
    variables: Json = {}  # for the template: `tools`, and the request's own
    callable: Tools | None = None


Prompt: TypeAlias = Chat | str | list[int]


class Job(Struct, frozen=True):
    prompt: Prompt
    max_tokens: int | None  # none takes the checkpoint's limit, or fills the model's window
    sampling: Json  # the fields of `Sampling` that the request set; the checkpoint has the rest
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: bytes = b""
    stream: bool = True  # or else outputs are merged, to save their trips
    logprobs: int | None = None
    echo: bool = False
    schema: Json | None = None
    prediction: str = ""
    token_sources: bool = False
    resume: list[int] = []
    weights: str = ""  # of the replica that last took it
    is_admitted: bool = False  # its request is under way, so it waits for room in a full queue

    @property
    def prefix(self) -> bytes:
        """What jobs that could share cached KV are likely to have in common."""
        if isinstance(self.prompt, Chat):
            opening = "".join(str(message["content"])[:512] for message in self.prompt.messages[:2])
        else:
            opening = str(self.prompt[:512])
        return self.cache_salt + opening[:512].encode()


class Dialect(Struct, frozen=True):
    """How to read a model's answer."""

    tool_format: ToolFormat | None = None
    is_thinking: bool = False  # the template has opened <think> for it


class Taken(Output, frozen=True):
    """A job's first output. It says that a replica has taken the job, and needs no token."""

    dialect: Dialect = Dialect()
    replica: str = ""
    is_emulated: bool = False
    weights: str = ""  # a commit on the hub, or a folder
    hold_s: float = 0.0  # the least time between its outputs, where the engine cannot see to that
