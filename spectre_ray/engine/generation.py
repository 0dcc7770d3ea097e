"""A request in progress: its sequence, its text and its stop rules."""

from copy import copy

from msgspec.structs import replace
from tokenizers import Tokenizer

from spectre_ray.engine.detokenizer import Detokenizer
from spectre_ray.engine.grammar import Grammar
from spectre_ray.engine.plan import NO_DRAFT, Draft, Outcome, Pick, Row
from spectre_ray.engine.request import FinishReason, Output, Piece, Request, Score, Source, Usage
from spectre_ray.engine.sequence import Sequence


class Generation(Sequence):
    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        super().__init__(request.id, list(request.prompt), b"own" + request.cache_salt)
        self.request = request
        self.sampling = replace(
            request.sampling,
            answer_start=len(request.prompt),
            end_tokens=frozenset() if request.ignore_eos else end_tokens,
        )
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.finish_reason: FinishReason | None = None
        self.grammar: Grammar | None = None
        self.was_preempted = False
        self._scores = [Score(request.prompt[0], None)] * request.score_prompt  # not yet sent
        self._detokenizer = Detokenizer(
            tokenizer, request.prompt, request.stop, request.show_special_tokens
        )
        for token in request.resume:
            self._append(token)  # the client has this text already

    @property
    def draft_room(self) -> int:
        """The longest draft that, with its bonus, stays within `max_tokens`."""
        return self.request.max_tokens - self.usage.completion_tokens - 1

    @property
    def reusable(self) -> int:
        return len(self._scores) - 1 if self._is_scoring_prompt else super().reusable

    def next_row(self, count: int, draft: Draft = NO_DRAFT) -> Row:
        pick = None
        if count == self.pending and self.request.max_tokens:
            history = list(self.tokens) if self.sampling.penalises else []
            masks = self.grammar.masks(draft.tokens) if self.grammar else []
            pick = Pick(self.sampling, len(self.tokens), draft, history=history, masks=masks)
        row = self.row(count, pick)
        if self.request.logprobs is None:
            return row
        following = self.tokens[row.start + 1 : row.start + count + 1] * self._is_scoring_prompt
        return replace(row, logprobs=self.request.logprobs, following=following)

    def advance(self, row: Row, outcome: Outcome) -> Output | None:
        """Applies a finished row. A chunk that leaves some of the prompt has nothing to say."""
        self.computed += len(row.tokens)
        if row.following:  # a preempted prompt is scored again from where it restarts
            del self._scores[row.start + 1 :]
        self._scores += outcome.scores
        return None if self.pending else self.commit(outcome.tokens, row.draft)

    def commit(self, tokens: list[int], draft: Draft = NO_DRAFT) -> Output:
        """Takes a round's tokens as if they had come one by one, up to the first that ends it."""
        start, texts = len(self.tokens), []
        if not self.request.max_tokens:
            self.finish_reason = "length"
        for token in tokens:
            texts.append(self._append(token))
            if self.finish_reason:
                break
        kept = self.tokens[start:]
        self.computed = len(self.tokens) - 1  # discards the KV of rejected drafts
        accepted = draft and draft[: min(len(kept), len(tokens) - 1)]
        if draft:
            self.usage.rounds += 1
            self.usage.drafted += draft.drafted
            self.usage.accepted += accepted.drafted
            self.usage.copied += draft.copied
            self.usage.copied_accepted += accepted.copied
        scores, self._scores = self._scores[: len(self._scores) - len(tokens) + len(kept)], []
        error = self.grammar.error if self.grammar else None
        pieces = _pieces(texts, accepted) if self.request.token_sources else []
        text, usage = "".join(texts), copy(self.usage)
        return Output(self.id, kept, text, usage, self.finish_reason, scores, error, pieces)

    @property
    def _is_scoring_prompt(self) -> bool:
        return self.request.score_prompt and not self.usage.completion_tokens

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        self.usage.completion_tokens += 1
        ends = token in self.sampling.end_tokens
        may_stop = self.usage.completion_tokens >= self.sampling.min_tokens
        text = "" if ends else self._detokenizer.push(token, may_stop)
        if ends or self._detokenizer.stopped or self.draft_room < 0:
            text += self._detokenizer.flush()
            self.finish_reason = "stop" if ends or self._detokenizer.stopped else "length"
        elif self.grammar:
            self.grammar.advance(token)
            self.finish_reason = "error" if self.grammar.error else None
        return text


def _pieces(texts: list[str], accepted: Draft) -> list[Piece]:
    def source(index: int) -> Source:
        if index < accepted.drafted:
            return "drafter"
        return "copy" if index < len(accepted) else "target"

    return [Piece(text, source(index)) for index, text in enumerate(texts)]
