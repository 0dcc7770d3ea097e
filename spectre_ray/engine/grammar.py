"""Keeps an answer within a grammar, through llguidance."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._mask = matcher.compute_bitmask()  # for the next token, a bit for each id

    @property
    def error(self) -> str | None:
        """Set once the grammar has proved invalid, or too costly to follow."""
        return self._matcher.get_error() or None

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = self._matcher.compute_bitmask()

    def masks(self, draft: list[int]) -> list[bytes]:
        """One for each position that verifying can reach: none lies past a forbidden draft."""
        masks, ahead = [self._mask], self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            if token // 8 >= len(masks[-1]) or not masks[-1][token // 8] >> token % 8 & 1:
                break
            ahead.consume_token(token)
            masks.append(ahead.compute_bitmask())
        return masks


class GrammarCompiler:
    """Compiles on a thread of its own, and without the GIL, so that no stream waits for it."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._thread = ThreadPoolExecutor(1, "grammar")

    def warm_up(self) -> None:
        """Indexes the vocabulary now, because that holds the GIL for up to seconds."""
        self.compile('start: "a"', []).exception()  # if it fails, so will each grammar, with why

    def compile(self, source: str, consumed: list[int]) -> Future[Grammar]:
        return self._thread.submit(self._compile, source, consumed)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        size = self._tokenizer.get_vocab_size()  # an embedding may be padded beyond it
        ends = sorted(token for token in self._end_tokens if token < size)
        return LLTokenizer(self._tokenizer.to_str(), eos_token=ends or None)

    def _compile(self, source: str, consumed: list[int]) -> Grammar:
        matcher = LLMatcher(self.vocabulary, source, log_level=0)
        matcher.consume_tokens(consumed)
        return Grammar(matcher)
