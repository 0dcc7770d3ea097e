"""The exact bytes of each token, which need not be whole characters."""

import re

from msgspec.structs import replace
from tokenizers import Tokenizer

from spectre_ray.engine.request import Score

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + i): b for i, b in enumerate(_OTHERS)}


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder().keys()
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)

    def spell(self, score: Score) -> Score:
        return replace(
            score, spelling=self._bytes(score.token), top=list(map(self.spell, score.top))
        )

    def _bytes(self, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token) or ""  # padding rows have none
        if token in self._added:
            return name.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF.get(character, ord("?")) for character in name)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        return name.replace("▁", " ").encode()
