"""What goes into the engine and what comes out."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Token = Annotated[int, Meta(ge=0, lt=2**31)]
FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True):
    """How tokens are picked. The bounds hold for what arrives from another process."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0  # 0 keeps every token
    seed: int = 0
    choice: Annotated[int, Meta(ge=0)] = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5


class Request(Struct, frozen=True):
    id: str
    prompt: list[Token]
    max_tokens: int  # the caller keeps the prompt plus this within the model's length
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    speculation: bool = True
    cache_salt: bytes = b""  # requests share cached prefixes only if their salts are equal
    resume: list[Token] = []  # the answer so far, when another replica began it


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0  # that verified a draft


class Output(Struct, frozen=True):
    """What one round added to a request. `usage` is the total so far."""

    id: str
    tokens: list[int]
    text: str
    usage: Usage
    finish_reason: FinishReason | None = None


def merged(outputs: list[Output]) -> Output:
    """Consecutive outputs of one request, as one."""
    tokens = [token for output in outputs for token in output.tokens]
    return replace(outputs[-1], tokens=tokens, text="".join(output.text for output in outputs))
