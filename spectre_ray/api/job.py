"""One answer that the gateway wants of a replica, before any tokenising."""

from typing import Any

from msgspec import Struct

from spectre_ray.engine.request import Sampling


class Chat(Struct, frozen=True):
    messages: list[dict[str, Any]]


class Job(Struct, frozen=True):
    prompt: Chat | str | list[int]
    max_tokens: int | None  # none fills the model's window
    sampling: Sampling
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: bytes = b""
    stream: bool = True  # or else outputs are merged, to save their trips
    resume: list[int] = []

    @property
    def prefix(self) -> bytes:
        """What jobs that could share cached KV are likely to have in common."""
        if isinstance(self.prompt, Chat):
            opening = "".join(str(message["content"])[:512] for message in self.prompt.messages[:2])
        else:
            opening = str(self.prompt[:512])
        return self.cache_salt + opening[:512].encode()
