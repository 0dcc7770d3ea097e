"""Turns tokens into text as they come, holding back whatever might yet change."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer

_CONTEXT_TOKENS = 4  # some decoders drop or add a space according to the token before
_CHARACTER_BYTES = 4
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Never emits part of a character, nor any part of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str],
        show_special: bool = False,
    ) -> None:
        self.stopped = False
        self._decode = partial(tokenizer.decode, skip_special_tokens=not show_special)
        self._stop = stop
        self._context = _tail(tokenizer, prompt)
        self._unread: list[int] = []
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        self._unread.append(token)
        text = self._read()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._unread = self._unread, []
        return self._release(text, may_stop)

    def flush(self) -> str:
        """The held text, once no token will follow. A character cut short is dropped."""
        if self.stopped:
            return ""
        return self._release(self._read().rstrip(_INCOMPLETE), True) + self._held

    def _read(self) -> str:
        known = self._decode(self._context)
        text: str = self._decode(self._context + self._unread)
        return text[len(known) :]

    def _release(self, text: str, may_stop: bool) -> str:
        text, self._held = self._held + text, ""
        found = [index for stop in self._stop if (index := text.find(stop)) >= 0]
        if found and may_stop:
            self.stopped = True
            return text[: min(found)]
        start = next(
            start
            for start in range(len(text) + 1)
            if start == len(text) or any(stop[:-1].startswith(text[start:]) for stop in self._stop)
        )
        self._held = text[start:]
        return text[:start]


def _tail(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """Starts on a whole character: byte fallback garbles all of a run of bytes that does not."""
    tails = [prompt[-(_CONTEXT_TOKENS + extra) :] for extra in range(_CHARACTER_BYTES)]
    whole = (tail for tail in tails if not tokenizer.decode(tail).startswith(_INCOMPLETE))
    return next(whole, tails[0])
