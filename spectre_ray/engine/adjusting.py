"""Applies penalties, bias, `min_tokens` and the grammar at one position of a pass."""

import numpy as np

from spectre_ray.engine.plan import Pick
from spectre_ray.engine.request import Sampling
from spectre_ray.kernels.interface import Floats


def adjusts(pick: Pick) -> bool:
    """Whether any rule applies, at any of the pick's positions."""
    sampling = pick.sampling
    is_short = pick.position - sampling.answer_start < sampling.min_tokens
    return bool(sampling.penalises or sampling.logit_bias or is_short or pick.masks)


def adjust(logits: Floats, pick: Pick, index: int) -> Floats:
    """For the position after `index` drafts, which count as if they were already committed."""
    sampling = pick.sampling
    answered = pick.position + index - sampling.answer_start
    if adjusts(pick):
        logits = logits.copy()
    if sampling.penalises:
        _penalise(logits, pick.history + pick.draft.tokens[:index], answered, sampling)
    for token, bias in sampling.logit_bias.items():
        if token < len(logits):
            logits[token] += bias
    if answered < sampling.min_tokens:
        logits[[token for token in sampling.end_tokens if token < len(logits)]] = -np.inf
    if pick.masks:
        mask = np.frombuffer(pick.masks[index], np.uint8)
        logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _penalise(logits: Floats, history: list[int], answered: int, sampling: Sampling) -> None:
    """Repetition counts the prompt too, as in transformers. The others count only the answer."""
    tokens = np.array(history, np.int64)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = tokens[tokens < len(logits)]
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    answer = tokens[max(0, len(tokens) - answered) :]
    used, counts = np.unique(answer[answer < len(logits)], return_counts=True)
    logits[used] -= sampling.presence_penalty + sampling.frequency_penalty * counts
