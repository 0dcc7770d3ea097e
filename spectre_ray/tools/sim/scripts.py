"""What the two models said to some requests, written down, and the script that plays it back."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.engine.slots import Ints, Reals, Tokens

_UNSAID = 1_000_000  # beyond any vocabulary
_WRONG = _UNSAID // 2  # and beyond the longest request of a scenario


@dataclass(frozen=True)
class ScriptedRequest:
    prompt: Sequence[int]
    answer: Sequence[int]
    guesses: Sequence[int]  # the drafter's, at each position, given the true answer up to there
    confidences: Sequence[float]
    max_tokens: int | None = None
    """If that is more than the answer, it ends unforeseen, with a token that ends every answer."""

    @property
    def matches(self) -> int:
        return sum(guess == token for guess, token in zip(self.guesses, self.answer, strict=True))

    @property
    def limit(self) -> int:
        return self.max_tokens or len(self.answer)

    def request(self, index: int) -> Request:
        return Request(
            str(index),
            list(self.prompt),
            self.limit,
            Sampling(seed=index),
            ignore_eos=self.limit == len(self.answer),
            cache_salt=str(index).encode(),
        )


class RecordedScript:
    """A request's seed is the index of its script. Past an answer's end no guess is right."""

    def __init__(self, scripted: Sequence[ScriptedRequest]) -> None:
        self.requests = [each.request(index) for index, each in enumerate(scripted)]
        self.longest = max(len(t.prompt) + len(t.answer) for t in scripted)
        self.end_tokens = frozenset(t.answer[-1] for t in scripted if t.limit > len(t.answer))
        self._answers = np.array([x for t in scripted for x in (*t.answer, _UNSAID)], np.int32)
        self._guesses = np.array([x for t in scripted for x in (*t.guesses, _WRONG)], np.int32)
        self._confidences = np.array(
            [x for t in scripted for x in (*t.confidences, t.confidences[0])]
        )
        prompts, answers = np.array([(len(t.prompt), len(t.answer)) for t in scripted]).T
        self._ends = (answers + 1).cumsum()[:, None] - 1
        self._origins = self._ends - (prompts + answers)[:, None]

    def answers(self, requests: Sequence[Sampling], positions: Ints) -> Tokens:
        tokens: Tokens = self._answers[self._places(requests, positions)]
        return tokens

    def guesses(self, requests: Sequence[Sampling], positions: Ints) -> tuple[Tokens, Reals]:
        places = self._places(requests, positions)
        return self._guesses[places], self._confidences[places]

    def _places(self, requests: Sequence[Sampling], positions: Ints) -> Ints:
        indices = np.array([each.seed for each in requests])
        places: Ints = np.minimum(self._origins[indices] + positions, self._ends[indices])
        return places


def synthetic(
    prompt_tokens: int, answer_tokens: int, acceptance: float, seed: int
) -> ScriptedRequest:
    """Its guesses are right where an emulated drafter's are. No token recurs, so none is copied."""
    script = RandomScript(np.arange(2, dtype=np.int32), acceptance)
    request = [Sampling(fingerprint=zlib.crc32(str(seed).encode()))]
    answer = range(prompt_tokens, prompt_tokens + answer_tokens)
    positions = np.array([answer])
    guesses, confidences = script.guesses(request, positions)
    marked = positions + _WRONG * (guesses != script.answers(request, positions))
    return ScriptedRequest(
        range(prompt_tokens), answer, marked[0].tolist(), confidences[0].tolist()
    )
