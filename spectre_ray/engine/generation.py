"""A request in progress: its sequence, its text and its stop rules."""

from copy import copy

from tokenizers import Tokenizer

from spectre_ray.engine.detokenizer import Detokenizer
from spectre_ray.engine.plan import NO_DRAFT, Draft, Pick
from spectre_ray.engine.request import FinishReason, Output, Request, Usage
from spectre_ray.engine.sequence import Sequence


class Generation(Sequence):
    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        super().__init__(request.id, list(request.prompt), b"own" + request.cache_salt)
        self.request = request
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.finish_reason: FinishReason | None = None
        self._end_tokens = frozenset() if request.ignore_eos else end_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt, request.stop)
        for token in request.resume:
            self._append(token)  # the client has this text already

    @property
    def draft_room(self) -> int:
        """The longest draft that, with its bonus, stays within `max_tokens`."""
        return self.request.max_tokens - self.usage.completion_tokens - 1

    def pick(self, draft: Draft = NO_DRAFT) -> Pick:
        return Pick(self.request.sampling, len(self.tokens), draft)

    def commit(self, tokens: list[int], drafted: int) -> Output:
        """Takes a round's tokens as if they had come one by one, up to the first that ends it."""
        start, text = len(self.tokens), ""
        for token in tokens:
            text += self._append(token)
            if self.finish_reason:
                break
        kept = self.tokens[start:]
        self.computed = len(self.tokens) - 1  # rolls back the KV of rejected drafts
        if drafted:
            self.usage.rounds += 1
            self.usage.drafted += drafted
            self.usage.accepted += min(len(kept), len(tokens) - 1)
        return Output(self.id, kept, text, copy(self.usage), self.finish_reason)

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        self.usage.completion_tokens += 1
        ends = token in self._end_tokens
        text = "" if ends else self._detokenizer.push(token)
        if ends or self._detokenizer.stopped or self.draft_room < 0:
            text += self._detokenizer.flush()
            self.finish_reason = "stop" if ends or self._detokenizer.stopped else "length"
        return text
