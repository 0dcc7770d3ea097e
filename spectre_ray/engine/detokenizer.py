"""Turns tokens into text as they come, holding back whatever might yet change."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer

_CONTEXT_TOKENS = 4  # some decoders drop or add a space according to the token before
_CHARACTER_BYTES = 4
_INCOMPLETE = "\ufffd"
_FIRST_STAND_IN = 0xD800  # surrogates, which no decoded text has


class Detokenizer:
    """Never emits part of a character, nor part of a stop string unless told to include it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str],
        show_special: bool = False,
        include_stop: bool = False,
    ) -> None:
        self.stopped = False
        self.stop_string: str | None = None
        self._include_stop = include_stop
        self._decode = partial(tokenizer.decode, skip_special_tokens=not show_special)
        # A hidden token that a stop string names goes through the text as one stand-in character.
        named = {} if show_special else _special_tokens_in(stop, tokenizer)
        self._stand_ins = {token: chr(_FIRST_STAND_IN + i) for i, token in enumerate(named)}
        self._hide = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stop = {text: text for text in stop}  # as it would appear, and as it was given
        for given in stop:
            text = given
            for token, spelling in named.items():
                text = text.replace(spelling, self._stand_ins[token])
            self._stop[text] = given
        self._context = _tail(tokenizer, prompt)
        self._unread: list[int] = []
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        if stand_in := self._stand_ins.get(token):
            text, self._unread = self._read().rstrip(_INCOMPLETE), []
            return self._release(text + stand_in, may_stop)
        self._unread.append(token)
        text = self._read()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._unread = self._unread, []
        return self._release(text, may_stop)

    def extend(self, tokens: list[int]) -> str:
        """As `push` for each in turn, and many times faster. For an answer with no stop strings."""
        self._unread += tokens
        text, last = self._read(), self._decode(tokens[-1:])
        if text and last and _INCOMPLETE not in text + last:
            # The context that `push` would leave: a stray byte garbles all the bytes before it.
            self._context, self._unread = tokens[-1:], []
            return text
        del self._unread[-len(tokens) :]
        return "".join(map(self.push, tokens))

    def flush(self) -> str:
        """The held text, once no token will follow. A character cut short is dropped."""
        if self.stopped:
            return ""
        text = self._release(self._read().rstrip(_INCOMPLETE), True)
        return text + self._held.translate(self._hide)

    def _read(self) -> str:
        known = self._decode(self._context)
        text: str = self._decode(self._context + self._unread)
        return text[len(known) :]

    def _release(self, text: str, may_stop: bool) -> str:
        text, self._held = self._held + text, ""
        found = [(index, stop) for stop in self._stop if (index := text.find(stop)) >= 0]
        if found and may_stop:
            index, stop = min(found)
            self.stopped, self.stop_string = True, self._stop[stop]
            return text[:index].translate(self._hide) + self.stop_string * self._include_stop
        start = next(
            start
            for start in range(len(text) + 1)
            if start == len(text) or any(stop[:-1].startswith(text[start:]) for stop in self._stop)
        )
        self._held = text[start:]
        return text[:start].translate(self._hide)


def _special_tokens_in(stop: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.get_added_tokens_decoder() if stop else {}
    text = "\0".join(stop)
    named = {
        id_: each.content for id_, each in added.items() if each.special and each.content in text
    }
    return dict(sorted(named.items(), key=lambda item: -len(item[1])))  # one may contain another


def _tail(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """Starts on a whole character: byte fallback garbles all of a run of bytes that does not."""
    tails = [prompt[-(_CONTEXT_TOKENS + extra) :] for extra in range(_CHARACTER_BYTES)]
    whole = (tail for tail in tails if not tokenizer.decode(tail).startswith(_INCOMPLETE))
    return next(whole, tails[0])
