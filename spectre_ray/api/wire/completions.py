"""OpenAI's chat completions and completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Raw, json
from pydantic import Field

from spectre_ray.api import refusals
from spectre_ray.api.answers import ParsedAnswer, Writer
from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import MAX_CHOICES, MAX_LOGPROBS, Body, TokenIds, TokenLimit
from spectre_ray.api.job import Chat, Job, Json, Prompt
from spectre_ray.api.parsing import Delta, Part
from spectre_ray.api.request_bodies import Conversation, GenerationRequest
from spectre_ray.api.structured_outputs import Structured

_USUAL_WINDOW = 8192


class StreamOptions(Body):
    checks_spelling = True

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest, Structured):
    n: int = Field(1, ge=1, le=128)
    max_completion_tokens: TokenLimit | None = None
    stream_options: StreamOptions = StreamOptions()
    token_sources: bool = False

    def _choices(
        self,
        prompts: list[Prompt],
        caller: bytes,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> list[Job]:
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"the prompts times n make over {MAX_CHOICES} choices", "n")
        if logprobs is not None:
            echoed = sum(len(each) for each in prompts if echo and not isinstance(each, Chat))
            answered = _USUAL_WINDOW if max_tokens is None else max_tokens
            if (echoed + len(prompts) * answered) * self.n * (1 + logprobs) > MAX_LOGPROBS:
                message = f"the response could have over {MAX_LOGPROBS} logprobs"
                raise ApiError(400, message, "logprobs")
        options = {"logprobs": logprobs, "echo": echo, "token_sources": self.token_sources}
        return self._jobs(prompts, self.n, caller, max_tokens, **options, **self._constraint())


class ChatRequest(ChoicesRequest, Conversation):
    refused = refusals.CHAT

    max_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def jobs(self, caller: bytes) -> list[Job]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true", "top_logprobs")
        max_tokens = min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._choices([self.chat()], caller, max_tokens, logprobs)

    def writer(self, jobs: Sequence[Job]) -> Writer:
        return _ChatWriter(self, jobs)


class CompletionRequest(ChoicesRequest):
    refused = refusals.COMPLETION

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_CHOICES, fail_fast=True)]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True)]
    )
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    def jobs(self, caller: bytes) -> list[Job]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        limits = (self.max_completion_tokens, self.max_tokens)
        max_tokens = min((limit for limit in limits if limit is not None), default=16)
        return self._choices(prompts, caller, max_tokens, self.logprobs, self.echo)

    def writer(self, jobs: Sequence[Job]) -> Writer:
        return _TextWriter(self, jobs, "cmpl-", "text_completion")


class _ChoicesWriter(Writer):
    def __init__(
        self, request: ChoicesRequest, jobs: Sequence[Job], id_prefix: str, kind: str
    ) -> None:
        super().__init__(id_prefix, jobs)
        self._request = request
        self.labels |= {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }

    @abstractmethod
    def _said(self, index: int, deltas: list[Delta] | None) -> tuple[str, Any]:
        """A choice's field for its text, and the value: the whole, or else only these deltas."""

    def body(self) -> Json:
        choices = (self._choice(i, *self._said(i, None)) for i in range(len(self.answers)))
        encoded = [Raw(json.encode(each)) for each in choices]  # each call holds the GIL
        return self.labels | {"choices": encoded} | self._totals() | self.notes

    def chunk(self, index: int, deltas: list[Delta]) -> bytes:
        field, said = self._said(index, deltas)
        choice = self._choice(index, field, said)
        if not (said or choice["logprobs"] or choice["finish_reason"] or "token_sources" in choice):
            return b""
        chunk = self.labels | {"choices": [choice]}
        if self._request.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if self.notes:
            chunk, self.notes = chunk | self.notes, {}
        return _event(chunk)

    def ending(self, error: ApiError | None) -> bytes:
        last = _event(error.body) if error else b""
        if not error and self._request.stream_options.include_usage:
            last = _event(self.labels | {"choices": []} | self._totals())
        return last + b"data: [DONE]\n\n"

    def _choice(self, index: int, field: str, said: Any) -> Json:
        answer = self.answers[index]
        output = answer.last
        choice = {
            "index": index,
            field: said,
            "logprobs": answer.logprobs.take(),
            "finish_reason": output.finish_reason,
        }
        if output.finish_reason and answer.has_called:
            choice["finish_reason"] = "tool_calls"
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if answer.job.token_sources and (said or output.pieces or output.finish_reason):
            choice["token_sources"] = output.pieces
        return choice

    def _totals(self) -> Json:
        return {"usage": self._usage(), "speculation": self.speculation()}

    def _usage(self) -> Json:
        usages = [answer.last.usage for answer in self.answers]
        prompts = usages[:: self._request.n]  # a prompt counts once
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        details = {"reasoning_tokens": sum(answer.reasoning_tokens for answer in self.answers)}
        if self._request.prediction:
            accepted = sum(usage.predicted_accepted for usage in usages)
            details["accepted_prediction_tokens"] = accepted
            details["rejected_prediction_tokens"] = sum(u.predicted for u in usages) - accepted
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": details,
        }


class _TextWriter(_ChoicesWriter):
    def _said(self, index: int, deltas: list[Delta] | None) -> tuple[str, Any]:
        return "text", self.answers[index].last.text


class _ChatWriter(_ChoicesWriter):
    def __init__(self, request: ChatRequest, jobs: Sequence[Job]) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, jobs, "chatcmpl-", kind)
        self._unbegun = set(range(len(jobs)))
        self._calls = Counter[int]()  # that each choice has begun

    def _said(self, index: int, deltas: list[Delta] | None) -> tuple[str, Any]:
        if deltas is None:
            return "message", _message(self.answers[index])
        delta: Json = {}
        if index in self._unbegun:
            self._unbegun.remove(index)
            delta = {"role": "assistant", "content": ""}
        for part, text, is_first in deltas:
            if part.kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif part.kind == "reasoning":
                delta["reasoning"] = delta["reasoning_content"] = text
            else:
                self._calls[index] += is_first
                call = _call(part, text) if is_first else {"function": {"arguments": text}}
                delta.setdefault("tool_calls", []).append({"index": self._calls[index] - 1} | call)
        return "delta", delta


def _message(answer: ParsedAnswer) -> Json:
    content = "".join(part.text for part in answer.parts if part.kind == "text")
    message: Json = {"role": "assistant", "content": content}
    if reasoning := "".join(part.text for part in answer.parts if part.kind == "reasoning"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := [_call(part, part.text) for part in answer.parts if part.kind == "call"]:
        message |= {"tool_calls": calls, "content": content or None}
    return message


def _call(part: Part, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.call_id, "type": "function", "function": function}


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % json.encode(data)
