"""Runs a drafter over logged answers, for what it would have guessed at each position."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from spectre_ray.engine.request import Sampling
from spectre_ray.engine.runner import known_tokens
from spectre_ray.engine.sampling import pick_with_confidence
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Model
from spectre_ray.speculation.compression import compress
from spectre_ray.speculation.translation import Language, overlaps
from spectre_ray.tools.advise.examples import Example
from spectre_ray.tools.sim.scripts import ScriptedRequest

_CHUNK_TOKENS = 96
_GREEDY = Sampling()


def guesser(
    model: Model, window: int, drafter: Checkpoint, target: Checkpoint
) -> Callable[[Example], ScriptedRequest]:
    if drafter.vocabulary_digest() == target.vocabulary_digest():
        return TeacherForcing(model, window, target.end_tokens).script
    theirs, own = (Language.read(each.tokenization, each.end_tokens) for each in (target, drafter))
    return partial(_through_text, TeacherForcing(model, window, drafter.end_tokens), theirs, own)


class TeacherForcing:
    def __init__(self, model: Model, window: int, end_tokens: frozenset[int]) -> None:
        """`end_tokens` are those of the examples' vocabulary."""
        self._model, self._window, self._end_tokens = model, window, end_tokens
        self._blocks = list(range(blocks_for(window)))
        self._cache = model.new_cache(len(self._blocks))
        self._cached: list[int] = []  # logs tend to share a long system prompt

    def script(self, example: Example) -> ScriptedRequest:
        """When its window is full it starts again from a compressed context, as a session does."""
        tokens, picks = example.prompt + example.answer, list[tuple[int, float]]()
        while (known := len(example.prompt) + len(picks)) < len(tokens):
            fits = len(tokens) <= self._window or known < self._window * 3 // 4
            context = (
                tokens[:known]
                if fits
                else compress(np.array(tokens[:known]), self._window).tolist()
            )
            picks += self._picks((context + tokens[known:-1])[: self._window], len(context) - 1)
        guesses, confidences = zip(*picks, strict=True)
        if (last := example.answer[-1]) in self._end_tokens:  # it stands for any of them
            guesses = tuple(last if guess in self._end_tokens else guess for guess in guesses)
        return ScriptedRequest(
            example.prompt, example.answer, guesses, confidences, example.max_tokens
        )

    def _picks(self, tokens: list[int], first: int) -> list[tuple[int, float]]:
        """After each of the tokens from index `first` on."""
        known = self._cached[:first]
        shared = next((i for i, token in enumerate(known) if token != tokens[i]), len(known))
        picks = []
        for start in range(shared, len(tokens), _CHUNK_TOKENS):
            chunk = tokens[start : start + _CHUNK_TOKENS]
            scored = range(max(0, first - start), len(chunk))
            batch = known_tokens(
                Batch.of([Run(chunk, start, self._blocks)], scored), self._model.vocab_size
            )
            logits = np.asarray(self._model.forward(batch, self._cache))
            picks += [pick_with_confidence(row, _GREEDY, 0) for row in logits]
        self._cached = tokens
        return picks


def _through_text(
    drafter: TeacherForcing, target: Language, own: Language, example: Example
) -> ScriptedRequest:
    """One of the target's tokens counts as guessed if all of the drafter's that it touches were."""
    *words, last = example.answer
    if not (has_ended := last in target.end_tokens):
        words.append(last)
    prompt = own.prompt(target.turns(np.array(example.prompt, np.int32)))
    answer = own.encode(target.decode(words)) or [0]
    run = drafter.script(replace(example, prompt=prompt, answer=answer))
    spans = list(overlaps(target.sizes(words), list(accumulate(own.sizes(answer)))))
    is_right = [list(run.guesses[span]) == answer[span] for span in spans] + [False] * has_ended
    guesses = [
        token if right else token ^ 1 for token, right in zip(example.answer, is_right, strict=True)
    ]
    confidences = [prod(run.confidences[span]) for span in spans] + [0.0] * has_ended
    return ScriptedRequest(example.prompt, example.answer, guesses, confidences, example.max_tokens)
