"""Writes a job's outputs as a completion, whole or as server-sent events."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from msgspec import json

from spectre_ray.api.errors import ApiError
from spectre_ray.api.schemas import ChatRequest, GenerationRequest
from spectre_ray.engine.request import FinishReason, Output, Usage

Json = dict[str, Any]


class Writer:
    def __init__(self, request: GenerationRequest) -> None:
        self._chat = isinstance(request, ChatRequest)
        self._options = request.stream_options
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def whole(self, outputs: AsyncIterator[Output]) -> Json:
        parts = [output async for output in outputs]
        text = "".join(part.text for part in parts)
        content = (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        return self._choice(content, parts[-1].finish_reason) | _totals(parts[-1].usage)

    async def events(
        self, first: Output, rest: AsyncIterator[Output]
    ) -> AsyncGenerator[bytes, None]:
        """One event for each round, however many tokens it committed."""
        if self._chat:
            yield _event(self._choice({"delta": {"role": "assistant", "content": ""}}, None))
        output = first
        try:
            while not output.finish_reason:
                if output.text:
                    yield _event(self._chunk(output))
                output = await anext(rest)
            yield _event(self._chunk(output))
        except ApiError as error:
            yield _event(error.body)
        else:
            if self._options.include_usage:
                yield _event(self._head | {"choices": []} | _totals(output.usage))
        yield b"data: [DONE]\n\n"

    def _chunk(self, output: Output) -> Json:
        content = {"delta": {"content": output.text}} if self._chat else {"text": output.text}
        chunk = self._choice(content, output.finish_reason)
        if self._options.continuous_usage_stats:
            chunk["usage"] = _totals(output.usage)["usage"]
        return chunk

    def _choice(self, content: Json, finish_reason: FinishReason | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]}


def _totals(usage: Usage) -> Json:
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "speculation": {
            "drafted": usage.drafted,
            "accepted": usage.accepted,
            "rounds": usage.rounds,
        },
    }


def _event(data: Json) -> bytes:
    return b"data: " + json.encode(data) + b"\n\n"
