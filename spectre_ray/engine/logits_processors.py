"""Applies penalties, bias, `min_tokens` and the grammar at one position of a pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import Ints, Tokens
from spectre_ray.kernels.interface import Floats


class Bias(NamedTuple):
    tokens: Ints
    values: Floats


def adjusts(sampling: Sampling, position: int) -> bool:
    """Whether any of its rules applies, from this position of the target's sequence on."""
    is_short = position - sampling.answer_start < sampling.min_tokens
    return bool(sampling.penalises or sampling.logit_bias or is_short)


def adjust(
    logits: Floats, sampling: Sampling, position: int, history: Tokens, mask: bytes | None
) -> Floats:
    """`history` has the tokens before, with any drafts as if they were already committed."""
    if not (mask or adjusts(sampling, position)):
        return logits
    logits, answered = logits.copy(), position - sampling.answer_start
    if sampling.penalises:
        _penalise(logits, history, answered, sampling)
    for bias in biases(sampling, position, len(logits)):
        logits[bias.tokens] += bias.values
    if mask:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    return logits


def biases(sampling: Sampling, position: int, vocab_size: int) -> Iterator[Bias]:
    """`logit_bias`, and −∞ for the end tokens until `min_tokens`."""
    if bias := sampling.logit_bias:
        tokens, values = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        yield Bias(tokens[tokens < vocab_size], values[tokens < vocab_size])
    if position - sampling.answer_start < sampling.min_tokens:
        ends = np.array([token for token in sampling.end_tokens if token < vocab_size], np.int64)
        if len(ends) < vocab_size:  # a peer could name them all, and leave none to pick
            yield Bias(ends, np.full(len(ends), -np.inf, np.float32))


def _penalise(logits: Floats, tokens: Tokens, answered: int, sampling: Sampling) -> None:
    """Repetition counts the prompt too, as in transformers. The others count only the answer."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = tokens[tokens < len(logits)]
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    answer = tokens[max(0, len(tokens) - answered) :]
    used, counts = np.unique(answer[answer < len(logits)], return_counts=True)
    logits[used] -= sampling.presence_penalty + sampling.frequency_penalty * counts
