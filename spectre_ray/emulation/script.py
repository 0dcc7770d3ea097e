"""What an emulated model says, and what its drafter guesses, with no arithmetic behind either."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import Ints, Reals, Tokens

_STRETCH_TOKENS = 16
_CONTRAST = 0.75  # at acceptance 0.8 a stretch has 0.68 or 0.92, and 45% of confidences top 0.9


class Script(Protocol):
    """`positions` has a row for each of the requests, and counts from the start of its prompt."""

    def answers(self, requests: Sequence[Sampling], positions: Ints) -> Tokens: ...

    def guesses(self, requests: Sequence[Sampling], positions: Ints) -> tuple[Tokens, Reals]:
        """A drafter's tokens, given the true answer up to each, and its confidence in them.

        After a wrong guess a real drafter is on a path of its own. Nothing that it says there can
        be accepted or is judged, so the true path's guesses stand in.
        """


@dataclass(frozen=True, eq=False)
class RandomScript:
    """Random `words` that never end. As with a real model, the answer depends on the prompt, and
    on the seed unless it is greedy. A guess is right as often as its confidence says."""

    words: Tokens  # at least two
    acceptance: float = 0.8

    def answers(self, requests: Sequence[Sampling], positions: Ints) -> Tokens:
        return self.words[self._word(_keys(requests), positions)]

    def guesses(self, requests: Sequence[Sampling], positions: Ints) -> tuple[Tokens, Reals]:
        keys, mean = _keys(requests), self.acceptance
        is_easy = _uniform(keys, positions // _STRETCH_TOKENS, stream=1) < 0.5
        means = mean + _CONTRAST * mean * (1 - mean) * np.where(is_easy, 1, -1)
        # This power of a uniform draw has that mean.
        confidences = _uniform(keys, positions, stream=2) ** ((1 - means) / np.maximum(means, 1e-9))
        is_wrong = _uniform(keys, positions, stream=3) >= confidences
        return self.words[(self._word(keys, positions) + is_wrong) % len(self.words)], confidences

    def _word(self, keys: Any, positions: Ints) -> Ints:
        return (_uniform(keys, positions, stream=0) * len(self.words)).astype(np.int64)


def _keys(requests: Sequence[Sampling]) -> Any:
    return np.array([each.fingerprint << 32 for each in requests], np.uint64)[:, None]


def _uniform(keys: Any, indices: Ints, stream: int) -> Reals:
    """From 0 up to 1, by SplitMix64's mixing."""
    z = (keys + (4 * indices + stream).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(multiplier)
    draws: Reals = (z >> np.uint64(11)) * 2.0**-53
    return draws
