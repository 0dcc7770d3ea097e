"""Drafts from a request's own text: what followed the last time that it ended as it does now."""

import sys
from bisect import bisect_right
from itertools import cycle, islice

MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
"""A copied token's grade is the index of the longest of these that matched before it."""


class Copier:
    """Keeps the tokens as the characters of a string, which Python searches at C's speed."""

    def __init__(self) -> None:
        self._text = ""

    def continuation(
        self, tokens: list[int], draft: list[int], count: int
    ) -> tuple[list[int], list[int]]:
        """Up to `count` tokens to follow `tokens` and then `draft`, and their grades."""
        self._text += _spelt(tokens[len(self._text) :])
        text = self._text + _spelt(draft)
        matched, source = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            found = text.rfind(text[-length:], 0, source)
            if found < 0:
                break
            matched, source = length, found + length
        if not matched:
            return [], []
        copied = [ord(each) for each in islice(cycle(text[source : source + count]), count)]
        return copied, [bisect_right(MATCH_LENGTHS, matched + i) - 1 for i in range(count)]


def _spelt(tokens: list[int]) -> str:
    return "".join(chr(min(token, sys.maxunicode)) for token in tokens)
