"""What the two models would say to a request, so that a rehearsal needs no weights."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from spectre_ray.engine.plan import Outcome, Pick

_UNSAID = 1_000_000  # beyond any vocabulary, and within what the copier can spell
_WRONG = _UNSAID // 2
_CONCENTRATION = 1.8  # at acceptance 0.75, 42% of confidences are over 0.9, as SmolLM2-135M's are


@dataclass(frozen=True)
class Script:
    prompt: Sequence[int]
    answer: Sequence[int]
    guesses: Sequence[int]  # the drafter's, at each position, given the true answer up to there
    confidences: Sequence[float]
    max_tokens: int | None = None
    """If that is more than the answer, it ends unforeseen, with a token that ends every answer."""

    @property
    def matches(self) -> int:
        return sum(guess == token for guess, token in zip(self.guesses, self.answer, strict=True))

    def verify(self, pick: Pick) -> Outcome:
        tokens = []
        for index, guess in enumerate([*pick.draft.tokens, None], pick.position - len(self.prompt)):
            tokens.append(self.answer[index] if index < len(self.answer) else _UNSAID)
            if tokens[-1] != guess:
                break
        return Outcome(tokens)

    def draft(self, pick: Pick) -> Outcome:
        """After a wrong guess a real drafter is on a path of its own, which no log has.

        Nothing that it says there can be accepted or is judged, as `verify` stops at the wrong
        guess. Only its confidence matters, for how long it goes on, and the true path's stands in.
        """
        index = pick.position - len(self.prompt)
        is_past_end = index >= len(self.answer)
        token = _UNSAID + 1 if is_past_end else self.guesses[index]
        confidence = self.confidences[index % len(self.answer)]
        return Outcome([token], confidence=confidence if pick.with_confidence else None)


def synthetic(prompt_tokens: int, answer_tokens: int, acceptance: float, seed: int) -> Script:
    """Each guess is right as often as its confidence says. No token recurs, so none is copied."""
    if not 0 <= acceptance <= 1:
        raise ValueError(f"acceptance is {acceptance}; use 0 to 1")
    if min(prompt_tokens, answer_tokens) < 1 or prompt_tokens + answer_tokens >= _WRONG:
        raise ValueError(
            f"a request has {prompt_tokens} + {answer_tokens} tokens; "
            f"each must be at least 1, and their sum under {_WRONG}"
        )
    rng, answer = random.Random(seed), range(prompt_tokens, prompt_tokens + answer_tokens)
    right, wrong = _CONCENTRATION * acceptance, _CONCENTRATION * (1 - acceptance)
    confidences = [rng.betavariate(right, wrong) if right and wrong else acceptance for _ in answer]
    guesses = [
        token if rng.random() < confidence else token + _WRONG
        for token, confidence in zip(answer, confidences, strict=True)
    ]
    return Script(range(prompt_tokens), answer, guesses, confidences)
