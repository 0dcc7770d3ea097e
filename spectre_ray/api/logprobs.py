"""Scores as the JSON of a choice's `logprobs`.

A token can have twenty alternatives, so its replica writes those, in `ScoreEncoder`. The gateway,
which every model shares, only joins what it is sent, in `ChatLogprobs` and `TextLogprobs`.
"""

import re
from functools import lru_cache
from itertools import accumulate
from typing import Any

from msgspec import Raw, json
from tokenizers import Tokenizer

from spectre_ray.api.job import Json
from spectre_ray.engine.request import Score

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + i): b for i, b in enumerate(_OTHERS)}
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # of a character, in UTF-8
_REMEMBERED_TOKENS = 1 << 16


class ScoreEncoder:
    """Knows the exact bytes of each token, which need not be whole characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder().keys()
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._bytes = lru_cache(_REMEMBERED_TOKENS)(self._look_up)

    def encode(self, score: Score, is_chat: bool, is_hidden: bool = False) -> Score:
        """Adds its `spelling`, and turns its `top` into `top_json`."""
        spell = self._bytes
        top: Any = None
        if is_chat:
            top = [_entry(spell(each.token), each.logprob) for each in score.top]
        elif score.logprob is not None:
            top = {_name(spell(each.token)): each.logprob for each in (*score.top, score)}
        return Score(
            score.token, score.logprob, (), spell(score.token), json.encode(top), is_hidden
        )

    def _look_up(self, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token) or ""  # padding rows have none
        if token in self._added:
            return name.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF.get(character, ord("?")) for character in name)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        return name.replace("▁", " ").encode()


class Logprobs:
    """Arrays that are encoded a run of scores at a time, so that little is left for the end."""

    def __init__(self) -> None:
        self._arrays: dict[str, list[Raw]] = {}

    def take(self) -> Json | None:
        """All that was added since the last call."""
        arrays, self._arrays = self._arrays, {}
        return arrays or None

    def _extend(self, **arrays: list[Any]) -> None:
        for name, entries in arrays.items():
            # Without its brackets, a run is encoded into an array as so many entries.
            self._arrays.setdefault(name, []).append(Raw(json.encode(entries)[1:-1]))


class ChatLogprobs(Logprobs):
    def add(self, scores: list[Score]) -> None:
        self._extend(
            content=[
                _entry(each.spelling, each.logprob, each.is_hidden)
                | {"top_logprobs": Raw(each.top_json)}
                for each in scores
            ]
        )


class TextLogprobs(Logprobs):
    _offset = 0

    def add(self, scores: list[Score]) -> None:
        shown = (b"" if each.is_hidden else each.spelling for each in scores)
        begun = (len(each.translate(None, _CONTINUATIONS)) for each in shown)
        *offsets, self._offset = accumulate(begun, initial=self._offset)
        self._extend(
            tokens=[_name(each.spelling) for each in scores],
            token_logprobs=[each.logprob for each in scores],
            top_logprobs=[Raw(each.top_json) for each in scores],
            text_offset=offsets,
        )


def _entry(spelling: bytes, logprob: float | None, is_hidden: bool = False) -> Json:
    return {
        "token": _name(spelling),
        "logprob": logprob,
        "bytes": [] if is_hidden else list(spelling),
    }


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
