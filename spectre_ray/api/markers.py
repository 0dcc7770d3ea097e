"""Tokenises a chat so that only its template can write a marker.

A marker is a special token, or an added token that the template writes, such as `<tool_response>`.
The template's own copies carry a secret seal through the rendering. So a request's text is never
searched or altered, and nothing that the template does to it (trimming, joining, wrapping it in
brackets) can make a marker of it.
"""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress

from tokenizers import AddedToken, Tokenizer

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Json
from spectre_ray.api.template import ChatTemplate

# What a model writes within its own turn, and so comes back in an assistant's content.
_WITHIN_A_TURN = re.compile(r"(?i)think|^</?tool_call>$|^<\|python_tag\|>$")
_WORDS = re.compile(r"(?:[^\W_]|[\s▁])+")  # added words and runs of whitespace are ordinary text

_USER, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}
_FUNCTION: Json = {"name": "f", "description": "a", "parameters": {"properties": {}}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": "a"}
_SAMPLES = [
    Chat([_USER, _ANSWER | {"reasoning_content": "a"}, _USER]),
    Chat([{"role": "system", "content": "a"}, _USER]),
    Chat(
        [_USER, {**_ANSWER, "tool_calls": [_CALL]}, _RESULT],
        {"tools": [{"type": "function", "function": _FUNCTION}]},
    ),
]


class ChatEncoder:
    """Thread-safe. A chat that spells no marker gets the tokens that transformers gives it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._seal = f"{secrets.randbits(128):039}"  # digits, which no change of case alters
        added = tokenizer.get_added_tokens_decoder()
        written, composed = _survey(
            template, [t.content for t in added.values() if not _WORDS.fullmatch(t.content)]
        )
        self._markers = {id_: t for id_, t in added.items() if t.special or t.content in written}
        spellings = [token.content for token in self._markers.values()]
        marker = _any_of(spellings)
        opening = _any_of(each[:end] for each in composed for end in range(1, len(each)))
        self._marker = re.compile(marker)
        self._own_marker = re.compile(_any_of(filter(_WITHIN_A_TURN.search, spellings)))
        self._stray_seal = re.compile(f"{self._seal}(?!{marker})")
        to_seal = re.compile(rf"{marker}|{opening}\Z")
        self._template = template.with_literals(lambda text: self._sealed(to_seal, text))
        self._strict, self._sealed_ids = _sealed_only(tokenizer, self._markers, self._seal)
        # A Unigram model finds a marker in its own vocabulary, whatever the added tokens say.
        model = tokenizer.model
        unknown = {token.id for token in model.tokenize("\U0010fffd")}
        self._as_text = {
            id_: [part.id for character in token.content for part in model.tokenize(character)]
            for id_, token in self._markers.items()
            if id_ not in unknown
        }

    def render(self, chat: Chat) -> str:
        """The prompt's text, with a seal before each marker that is to be one."""
        messages = [
            message | {"content": self._sealed(self._own_marker, message["content"])}
            if message["role"] == "assistant"
            else message
            for message in chat.messages
        ]
        try:
            rendered = self._template.render(
                messages, chat.variables, chat.callable, chat.continues
            )
            return self._stray_seal.sub("", rendered)
        except ApiError as error:  # which may quote the template
            raise ApiError(error.status, self.unsealed(error.message), error.param) from None

    def unsealed(self, rendered: str) -> str:
        return rendered.replace(self._seal, "")

    def encode(self, rendered: str) -> list[int]:
        text, sealed = self.unsealed(rendered), rendered.count(self._seal)
        if len(self._marker.findall(text)) == sealed:
            tokens = _encode(self._tokenizer, text)
            # There are more if the tokenizer's normaliser has made a marker of other characters.
            if sum(token in self._markers for token in tokens) <= sealed:
                return tokens
        tokens = []
        for token in _encode(self._strict, rendered):
            tokens += self._as_text.get(token) or [self._sealed_ids.get(token, token)]
        return tokens

    def _sealed(self, pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(lambda match: self._seal + match[0], text)


def _survey(template: ChatTemplate, tokens: list[str]) -> tuple[set[str], set[str]]:
    """Those that the template writes, and of them those it builds, as in `'<|' + role + '|>'`."""
    pattern, spelt, composed = re.compile(_any_of(tokens)), set[str](), set[str]()

    def take_out(literal: str) -> str:
        spelt.update(pattern.findall(literal))
        return pattern.sub("\0", literal)

    remainder = template.with_literals(take_out)
    for chat in _SAMPLES:
        with suppress(ApiError):  # not every template takes every role
            composed.update(pattern.findall(remainder.render(chat.messages, chat.variables)))
    return spelt | composed, composed


def _sealed_only(
    tokenizer: Tokenizer, markers: dict[int, AddedToken], seal: str
) -> tuple[Tokenizer, dict[int, int]]:
    """A copy that reads a bare marker as text, and the true id for each of its sealed ones."""
    strict = Tokenizer.from_str(tokenizer.to_str())
    strict.add_special_tokens([token.content for token in markers.values()])
    strict.encode_special_tokens = True  # that is, as ordinary text
    strict.add_tokens(
        [
            AddedToken(seal + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in markers.values()
        ]
    )
    ids = {token.content: id_ for id_, token in strict.get_added_tokens_decoder().items()}
    return strict, {ids[seal + token.content]: id_ for id_, token in markers.items()}


def _any_of(spellings: Iterable[str]) -> str:
    longest_first = sorted(set(spellings), key=len, reverse=True)
    return f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})"


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Releases the GIL, which `Tokenizer.encode` does not."""
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
