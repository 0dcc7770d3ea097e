"""Turns prompts into tokens, and tokens back into text."""

from collections.abc import Iterable

from spectre_ray.api.errors import ApiError
from spectre_ray.api.history import FALLBACK
from spectre_ray.api.job import Chat, Dialect, Prompt, ToolFormatName
from spectre_ray.api.markers import ChatEncoder
from spectre_ray.api.template import ChatTemplate
from spectre_ray.api.tool_formats import TOOL_FORMATS
from spectre_ray.models.checkpoint import Checkpoint

_MOST_CHARACTERS_A_TOKEN = 8  # on average over a long text
_THINK, _THOUGHT = "<think>", "</think>"


class PromptEncoder:
    """Thread-safe, and it releases the GIL while it tokenises."""

    def __init__(
        self, checkpoint: Checkpoint, max_model_len: int, tool_format: ToolFormatName | None = None
    ) -> None:
        self.tokenizer = checkpoint.tokenizer()
        self._max_model_len = max_model_len
        self._vocab_size = checkpoint.vocab_size
        self._template = ChatTemplate.of(checkpoint, tool_format)
        self._chats = ChatEncoder(self._template, self.tokenizer) if self._template else None
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        added = self.tokenizer.get_added_tokens_decoder()
        self._added = {token.content: id_ for id_, token in added.items()}
        self.special_tokens = {id_ for id_, token in added.items() if token.special}
        self._tool_format = self._template.capabilities.tool_format if self._template else None
        self._thinks = _THINK in self._added or bool(
            self._template and self._template.mentions_thinking
        )

    def encode(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        if isinstance(prompt, str):
            self._check_size(prompt, "prompt")
            batch = self.tokenizer.encode_batch_fast(
                [prompt], add_special_tokens=add_special_tokens
            )
            return list(batch[0].ids)
        self.check_ids(prompt, "prompt")
        return prompt

    def encode_start(self, text: str) -> list[int]:
        """As much of a text as the model's window could hold."""
        start = text[: _MOST_CHARACTERS_A_TOKEN * self._max_model_len]
        encoded = self.tokenizer.encode_batch_fast([start], add_special_tokens=False)[0]
        return list(encoded.ids[: self._max_model_len])

    def decode(self, tokens: list[int]) -> str:
        self.check_ids(tokens, "tokens")
        return str(self.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def dialect(self, prompt: list[int], chat: Chat | None = None) -> Dialect:
        """Of the answer to a chat."""
        end = self.decode(prompt[-16:]).rstrip()
        is_thinking, has_begun = end.endswith(_THINK), end.endswith(_THOUGHT)
        if chat and chat.continues and (begun := chat.messages[-1]["content"].lstrip()):
            is_thinking, has_begun = begun.startswith(_THINK) and _THOUGHT not in begun, True
        is_barred = bool(chat and chat.variables.get("enable_thinking") is False)
        return Dialect(
            tool_format=self._tool_format or (FALLBACK if chat and chat.callable else None),
            is_thinking=is_thinking,
            may_think=self._thinks and not (has_begun or is_barred),
            thought_end=self._added.get(_THOUGHT),
        )

    def has_special_markers(self, chat: Chat) -> bool:
        """Whether its answer's text must show special tokens, for the gateway to parse it."""
        calls = TOOL_FORMATS[self._tool_format or FALLBACK].markers if chat.callable else ()
        return any(self._added.get(m) in self.special_tokens for m in (_THINK, _THOUGHT, *calls))

    def call_ban(self, chat: Chat | None) -> dict[int, float]:
        """A logit bias against calling, for a chat that lists tools and may call none."""
        if not (chat and self._tool_format and "tools" in chat.variables) or chat.callable:
            return {}
        opener = self._added.get(TOOL_FORMATS[self._tool_format].opener)
        return {} if opener is None else {opener: -100.0}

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

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self._chats is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        rendered = self._chats.render(chat)
        self._check_size(self._chats.unsealed(rendered), "messages")
        return self._chats.encode(rendered)

    def _check_size(self, text: str, field: str) -> None:
        """Spares the tokeniser a text that could not fit even as the longest tokens."""
        if (fewest := len(text) // self._longest_token) > self._max_model_len:
            raise self.too_long(f"at least {fewest}", field)
