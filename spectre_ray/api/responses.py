"""Writes the outputs of a request's jobs as one completion, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from msgspec import Raw, json
from msgspec.structs import replace

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Dialect, Job, Json, Taken
from spectre_ray.api.logprobs import ChatLogprobs, TextLogprobs
from spectre_ray.api.parsing import AnswerParser
from spectre_ray.api.schemas import GenerationRequest
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Usage, merged

Arrivals = AsyncIterator[tuple[int, Output]]

_SCORES_A_TURN = 1024  # of the event loop: a few milliseconds of work
_INLINE_TOKENS = 2048  # a longer answer is parsed in a thread


class Writer:
    def __init__(self, request: GenerationRequest, jobs: Sequence[Job]) -> None:
        self._request = request
        self._is_chat = isinstance(jobs[0].prompt, Chat)
        self._choices: list[_ChatChoice | _TextChoice] = [
            _ChatChoice(job) if self._is_chat else _TextChoice() for job in jobs
        ]
        self._usages = [Usage() for _ in jobs]
        self._scores_in_turn = 0
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def whole(self, arrivals: Arrivals) -> bytes:
        parts, tokens = defaultdict(list), 0
        async for index, output in arrivals:
            if output.scores:
                await self._add_scores(index, output)
                output = replace(output, scores=[])
            parts[index].append(output)
            tokens += len(output.tokens)

        def write() -> bytes:
            choices = (self._read(index, merged(parts[index])) for index in sorted(parts))
            encoded = [Raw(json.encode(each)) for each in choices]  # each call holds the GIL
            return json.encode(self._head | {"choices": encoded} | self._totals())

        return write() if tokens <= _INLINE_TOKENS else await asyncio.to_thread(write)

    async def events(
        self, early: list[tuple[int, Output]], rest: Arrivals
    ) -> AsyncGenerator[bytes, None]:
        """One event for each output of each choice, however many tokens it has."""
        try:
            yield b"".join([await self._chunk(index, output) for index, output in early])
            async for index, output in rest:
                if chunk := await self._chunk(index, output):
                    yield chunk
        except ApiError as error:
            yield _event(error.body)
        else:
            if self._request.stream_options.include_usage:
                yield _event(self._head | {"choices": []} | self._totals())
        yield b"data: [DONE]\n\n"

    async def _add_scores(self, index: int, output: Output) -> None:
        for start in range(0, len(output.scores), _SCORES_A_TURN):
            scores = output.scores[start : start + _SCORES_A_TURN]
            self._choices[index].logprobs.add(scores)
            self._scores_in_turn += len(scores)
            if self._scores_in_turn >= _SCORES_A_TURN:
                self._scores_in_turn = 0
                await asyncio.sleep(0)

    async def _chunk(self, index: int, output: Output) -> bytes:
        if output.scores:
            await self._add_scores(index, output)
        choice = self._read(index, output)
        if not any(value for key, value in choice.items() if key != "index"):
            return b""
        chunk: Json = self._head | {"choices": [choice]}
        if self._request.stream_options.continuous_usage_stats:
            chunk["usage"] = self._totals()["usage"]
        return _event(chunk)

    def _read(self, index: int, output: Output) -> Json:
        self._usages[index] = output.usage
        if isinstance(output, Taken) and output.is_emulated:
            self._head["emulated"] = True
        sources = {"token_sources": output.pieces} if self._request.token_sources else {}
        return {"index": index} | self._choices[index].read(output) | sources

    def _totals(self) -> Json:
        usages, prompts = self._usages, self._usages[:: self._request.n]  # a prompt counts once
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        accepted = sum(usage.predicted_accepted for usage in usages)
        predicted = {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": sum(usage.predicted for usage in usages) - accepted,
        }
        return {
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
                **({"completion_tokens_details": predicted} if self._request.prediction else {}),
            },
            "speculation": {
                name: sum(getattr(usage, name) for usage in usages) for name in SPECULATION_COUNTS
            },
        }


class _TextChoice:
    def __init__(self) -> None:
        self.logprobs = TextLogprobs()

    def read(self, output: Output) -> Json:
        logprobs = self.logprobs.take()
        return {"text": output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}


class _ChatChoice:
    def __init__(self, job: Job) -> None:
        self.logprobs = ChatLogprobs()
        self._job = job
        self._parser: AnswerParser | None = None

    def read(self, output: Output) -> Json:
        message: Json = {}
        if self._parser is None:
            dialect = output.dialect if isinstance(output, Taken) else Dialect()
            tools = self._job.prompt.callable if isinstance(self._job.prompt, Chat) else None
            self._parser, message = (
                AnswerParser(dialect, tools),
                {"role": "assistant", "content": ""},
            )
        earlier_calls = self._parser.calls
        delta = self._parser.feed(output.text, final=output.finish_reason is not None)
        if delta.content:
            message["content"] = delta.content
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls and self._job.stream:
            calls = enumerate(delta.calls, earlier_calls)
            message["tool_calls"] = [{"index": index} | call for index, call in calls]
        elif delta.calls:
            message |= {"tool_calls": delta.calls, "content": delta.content or None}

        has_called = output.finish_reason == "stop" and self._parser.calls
        return {
            "delta" if self._job.stream else "message": message,
            "logprobs": self.logprobs.take(),
            "finish_reason": "tool_calls" if has_called else output.finish_reason,
        }


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % json.encode(data)
