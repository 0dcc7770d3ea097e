"""Turns tokens into text as they come, holding back whatever might yet change."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 4  # some decoders drop or add a space according to the token before
_CHARACTER_BYTES = 4
_LONG_RUN = 4  # tokens, from which decoding them at once is faster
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
        self._tokenizer, self._skip_special = tokenizer, not show_special
        self._decode = partial(tokenizer.decode, skip_special_tokens=self._skip_special)
        self._include_stop = include_stop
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
        self._stop_starts = {text[0] for text in self._stop}
        self._held = ""
        context, self._is_mid_character = _context_of(tokenizer, prompt)
        self._restart(context)

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, self._skip_special)
        self._context = context  # the tokens of the last text
        self._unread: list[int] = []  # those since

    def push(self, token: int, may_stop: bool = True) -> str:
        if stand_in := self._stand_ins.get(token):
            before = self._peek().rstrip(_INCOMPLETE)
            self._restart(self._context)
            return self._release(before + stand_in, may_stop)
        if self._tokenizer.id_to_token(token) is None:  # the stream would read it again and again
            return ""
        self._unread.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # under byte fallback, a stray byte garbles text that is already out
            self._stream = DecodeStream([], self._skip_special)
            text = self._stream.step(self._tokenizer, self._unread)
        if not text:
            return ""
        self._context, self._unread = self._unread, []
        if self._is_mid_character:
            text, self._is_mid_character = text.lstrip(_INCOMPLETE), False
        if self._held or not self._stop_starts.isdisjoint(text):
            return self._release(text, may_stop)
        return text

    def extend(self, tokens: list[int]) -> str:
        """As `push` for each in turn, and faster. For an answer with no stop strings."""
        if len(tokens) >= _LONG_RUN and not self._is_mid_character:
            text, last = self._peek(tokens), self._decode(tokens[-1:])
            if last and _INCOMPLETE not in text + last:
                self._restart(tokens[-1:])
                return text
        return "".join(map(self.push, tokens))

    def flush(self) -> str:
        """The held text, once no token will follow. A character cut short is dropped."""
        if self.stopped:
            return ""
        text = self._release(self._peek().rstrip(_INCOMPLETE), True)
        return text + self._held.translate(self._hide)

    def _peek(self, more: Sequence[int] = ()) -> str:
        """What the stream holds back, which it has no way to flush."""
        text: str = self._decode([*self._context, *self._unread, *more])
        return text[len(self._decode(self._context)) :]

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


def _context_of(tokenizer: Tokenizer, prompt: list[int]) -> tuple[list[int], bool]:
    """The prompt's last whole characters, and whether a part of one follows them.

    A stream that is primed with a part of one would give the prompt's text as the answer's.
    """
    for cut in range(_CHARACTER_BYTES):
        end = max(0, len(prompt) - cut)
        for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _CHARACTER_BYTES):
            context = prompt[max(0, end - length) : end]
            if (text := tokenizer.decode(context)) == text.strip(_INCOMPLETE):
                return context, cut > 0
    return [], tokenizer.decode(prompt[-1:]).endswith(_INCOMPLETE)
