"""A request as its client sees it: its text, its stop rules and its usage."""

import zlib
from array import array
from copy import copy
from itertools import count
from time import monotonic

from msgspec.structs import replace
from tokenizers import Tokenizer

from spectre_ray.engine.detokenizer import Detokenizer
from spectre_ray.engine.grammar import Grammar
from spectre_ray.engine.request import (
    FinishReason,
    Output,
    Piece,
    Request,
    Score,
    Service,
    Source,
    Usage,
)

SOURCES: tuple[Source, ...] = ("target", "drafter", "copy", "copy")  # as a client is told
_, DRAFTER, COPY, PREDICTION = range(len(SOURCES))

_serials = count()


class Generation:
    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.serial = next(_serials)  # in order of arrival
        self.slot: int | None = None
        self.tokens = list(request.prompt)  # as far as it has taken them; its slot may be ahead
        self.sampling = replace(
            request.sampling,
            answer_start=len(request.prompt),
            end_tokens=request.stop_token_ids.union(() if request.ignore_eos else end_tokens),
            fingerprint=_fingerprint(request),
        )
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self.grammar: Grammar | None = None
        self.lora_slot, self.adapter_digest = 0, b""
        self.preemptions = 0
        self._arrived_at, self._queue_s = monotonic(), 0.0  # reported, and never acted on
        self._scores = [Score(request.prompt[0], None)] * request.score_prompt  # not yet sent
        self._detokenizer = Detokenizer(
            tokenizer,
            request.prompt,
            request.stop,
            request.show_special_tokens,
            request.include_stop,
        )
        for token in request.resume:
            self._append(token)  # the client has this text already

    @property
    def was_preempted(self) -> bool:
        return self.preemptions > 0

    @property
    def is_scoring_prompt(self) -> bool:
        return self.request.score_prompt and not self.usage.completion_tokens

    @property
    def reusable(self) -> int:
        """Tokens whose KV may come from the prefix cache, which holds no logits."""
        return len(self._scores if self.is_scoring_prompt else self.tokens) - 1

    def start(self, slot: int, cached_tokens: int) -> None:
        self.slot = slot
        if not self.was_preempted:
            self._queue_s = monotonic() - self._arrived_at
            self.usage.cached_tokens = 0 if self.request.resume else cached_tokens

    def add_scores(self, start: int, scores: list[Score]) -> None:
        """Of a run from `start`. A preempted prompt is scored again from where it restarts."""
        if self.is_scoring_prompt:
            del self._scores[start + 1 :]
        self._scores += scores

    def take(self, tokens: list[int], sources: list[int]) -> Output:
        """Takes tokens as if they had come one by one, up to the first that ends the answer."""
        request, usage, start = self.request, self.usage, len(self.tokens)
        allowed, texts = tokens[: request.max_tokens - usage.completion_tokens], []
        if not allowed:
            self.finish_reason = "length"
        is_plain = not (request.stop or request.token_sources or self.grammar)
        if is_plain and len(run := allowed[:-1]) > 1 and self.sampling.end_tokens.isdisjoint(run):
            self.tokens += run
            usage.completion_tokens += len(run)
            texts, allowed = [self._detokenizer.extend(run)], allowed[-1:]
        for token in allowed:
            texts.append(self._append(token))
            if self.finish_reason:
                break

        kept = self.tokens[start:]
        sources = sources[: len(kept)]
        usage.accepted += sources.count(DRAFTER)
        usage.predicted_accepted += (predicted := sources.count(PREDICTION))
        usage.copied_accepted += sources.count(COPY) + predicted
        scores, self._scores = self._scores[: len(self._scores) - len(tokens) + len(kept)], []
        error = self.grammar.error if self.grammar else None
        pieces = []
        if request.token_sources:
            pieces = [Piece(text, SOURCES[each]) for text, each in zip(texts, sources, strict=True)]
        text = "".join(texts)
        is_first_or_last = start == len(request.prompt) + len(request.resume) or self.finish_reason
        return Output(
            request.id,
            kept,
            text,
            copy(usage),
            self.finish_reason,
            scores,
            error,
            pieces,
            self._stop_reason,
            Service(self._queue_s, self.preemptions) if is_first_or_last else None,
        )

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        self.usage.completion_tokens += 1
        ends = token in self.sampling.end_tokens
        may_stop = self.usage.completion_tokens >= self.sampling.min_tokens
        is_stop_token = ends and token in self.request.stop_token_ids
        is_shown = not ends or (is_stop_token and self.request.include_stop)
        text = self._detokenizer.push(token, may_stop) if is_shown else ""
        is_full = self.usage.completion_tokens >= self.request.max_tokens
        if ends or self._detokenizer.stopped or is_full:
            text += self._detokenizer.flush()
            self.finish_reason = "stop" if ends or self._detokenizer.stopped else "length"
            self._stop_reason = token if is_stop_token else self._detokenizer.stop_string
        elif self.grammar:
            self.grammar.advance(token)
            self.finish_reason = "error" if self.grammar.error else None
        return text


def _fingerprint(request: Request) -> int:
    sampling = request.sampling
    noise = b"" if sampling.greedy else f"{sampling.seed},{sampling.choice}".encode()
    return zlib.crc32(array("i", request.prompt).tobytes() + noise)
