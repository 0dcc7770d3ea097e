"""Turns prompts into tokens, and tokens back into text."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Dialect, Prompt
from spectre_ray.api.template import ChatTemplate
from spectre_ray.models.checkpoint import Checkpoint

_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class PromptEncoder:
    """Thread-safe, and it releases the GIL while it tokenises."""

    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.tokenizer = checkpoint.tokenizer()
        self._max_model_len = max_model_len
        self._vocab_size = checkpoint.vocab_size
        self._template = ChatTemplate.of(checkpoint)
        self._literal = checkpoint.tokenizer()
        self._literal.encode_special_tokens = True  # that is, as ordinary text
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        added = self.tokenizer.get_added_tokens_decoder()
        self._added = {token.content: id_ for id_, token in added.items()}
        special = [token.content for token in added.values() if token.special]
        spellings = map(re.escape, sorted(special, key=len, reverse=True))
        self._special_pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self.has_special_markers = any(marker in special for marker in _MARKERS)

    def encode(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        if isinstance(prompt, str):
            self._check_size(prompt, "prompt")
            return self._encode(prompt, add_special_tokens)
        self.check_ids(prompt, "prompt")
        return prompt

    def decode(self, tokens: list[int]) -> str:
        self.check_ids(tokens, "tokens")
        return str(self.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def dialect(self, prompt: list[int]) -> Dialect:
        """Of the answer to a chat."""
        tool_format = self._template.tool_format if self._template else None
        return Dialect(tool_format, self.decode(prompt[-16:]).rstrip().endswith("<think>"))

    def added_token(self, text: str) -> int | None:
        return self._added.get(text)

    def check_ids(self, tokens: Iterable[int], field: str) -> None:
        if (largest := max(tokens, default=0)) >= self._vocab_size:
            message = f"token id {largest} is beyond the vocabulary of {self._vocab_size}"
            raise ApiError(400, message, field)

    def too_long(self, length: str, field: str) -> ApiError:
        limit = f"this model's maximum context length is {self._max_model_len} tokens"
        message = f"{limit}, but the prompt has {length}"
        return ApiError(400, message, field, "context_length_exceeded")

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _encode_chat(self, chat: Chat) -> list[int]:
        """Only the template makes special tokens: a request that spells one keeps it as text."""
        if self._template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        text = self._template.render(chat.messages, chat.variables)
        self._check_size(text, "messages")
        mark, given = secrets.token_hex(16), [chat.messages, chat.variables]
        if (marked := self._break_spellings(given, mark)) == given:
            return self._encode(text, add_special_tokens=False)
        pieces = self._special_pattern.split(self._template.render(*marked))  # text, special, ...
        texts = [piece.replace(mark, "") for piece in pieces[::2]]
        encodings = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        tokens = list(encodings[0].ids)
        for spelling, encoding in zip(pieces[1::2], encodings[1:], strict=True):
            tokens += [self._added[spelling], *encoding.ids]
        return tokens

    def _check_size(self, text: str, field: str) -> None:
        """Spares the tokeniser a text that could not fit even as the longest tokens."""
        if (fewest := len(text) // self._longest_token) > self._max_model_len:
            raise self.too_long(f"at least {fewest}", field)

    def _break_spellings(self, value: Any, mark: str) -> Any:
        match value:
            case str():
                return self._special_pattern.sub(lambda m: m[0][0] + mark + m[0][1:], value)
            case list():
                return [self._break_spellings(item, mark) for item in value]
            case dict():
                return dict(self._break_spellings([list(item) for item in value.items()], mark))
        return value
