"""Turns a job into an engine request: template, tokens and length checks."""

import re
import secrets
from typing import Any

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Job
from spectre_ray.api.template import ChatTemplate
from spectre_ray.engine.request import Request
from spectre_ray.models.checkpoint import Checkpoint


class PromptEncoder:
    """Thread-safe, and it releases the GIL while it tokenises."""

    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._vocab_size = checkpoint.architecture.vocab_size
        self._template = ChatTemplate.of(checkpoint)
        self._tokenizer = checkpoint.tokenizer()
        self._literal = checkpoint.tokenizer()
        self._literal.encode_special_tokens = True  # that is, as ordinary text
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: id_ for id_, token in added.items() if token.special}
        spellings = sorted(self._special, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def request(self, job: Job) -> Request:
        field = "messages" if isinstance(job.prompt, Chat) else "prompt"
        prompt = self.encode(job.prompt)
        if not prompt:
            raise ApiError(400, "the prompt is empty", field)
        room = self._max_model_len - len(prompt)
        if room < (needed := job.max_tokens or len(job.resume) + 1):
            raise self._too_long(f"{len(prompt)} and the answer needs {needed} more", field)
        return Request(
            id=secrets.token_hex(8),
            prompt=prompt,
            max_tokens=job.max_tokens or room,
            sampling=job.sampling,
            stop=job.stop,
            ignore_eos=job.ignore_eos,
            speculation=job.speculation,
            cache_salt=job.cache_salt,
            resume=job.resume,
        )

    def encode(self, prompt: Chat | str | list[int]) -> list[int]:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        if isinstance(prompt, str):
            self._check_size(prompt, "prompt")
            return list(self._tokenizer.encode_batch_fast([prompt])[0].ids)
        if (largest := max(prompt, default=0)) >= self._vocab_size:
            message = f"token id {largest} is beyond the vocabulary of {self._vocab_size}"
            raise ApiError(400, message, "prompt")
        return prompt

    def _encode_chat(self, chat: Chat) -> list[int]:
        """Only the template makes special tokens: a message that spells one stays text."""
        if self._template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        self._check_size(self._template.render(chat.messages), "messages")
        mark = secrets.token_hex(16)
        text = self._template.render(self._break_spellings(chat.messages, mark))
        if mark not in text:
            return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        pieces = self._special_pattern.split(text)  # text, special, text, ...
        texts = [piece.replace(mark, "") for piece in pieces[::2]]
        encodings = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        tokens = list(encodings[0].ids)
        for spelling, encoding in zip(pieces[1::2], encodings[1:], strict=True):
            tokens += [self._special[spelling], *encoding.ids]
        return tokens

    def _check_size(self, text: str, field: str) -> None:
        """Spares the tokeniser a text that could not fit even as the longest tokens."""
        if (fewest := len(text) // self._longest_token) > self._max_model_len:
            raise self._too_long(f"at least {fewest}", field)

    def _too_long(self, length: str, field: str) -> ApiError:
        limit = f"this model's maximum context length is {self._max_model_len} tokens"
        message = f"{limit}, but the prompt has {length}"
        return ApiError(400, message, field, "context_length_exceeded")

    def _break_spellings(self, value: Any, mark: str) -> Any:
        match value:
            case str():
                return self._special_pattern.sub(lambda m: m[0][0] + mark + m[0][1:], value)
            case list():
                return [self._break_spellings(item, mark) for item in value]
            case dict():
                return dict(self._break_spellings([list(item) for item in value.items()], mark))
        return value
