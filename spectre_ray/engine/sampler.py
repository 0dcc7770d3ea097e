"""Picks a batch's tokens from its logits and verifies its drafts, on the host."""

import numpy as np

from spectre_ray.engine import sampling as draw
from spectre_ray.engine.logits_processors import adjust
from spectre_ray.engine.plan import Picks, Plan, Proposals
from spectre_ray.engine.request import Score
from spectre_ray.engine.slots import Slots
from spectre_ray.kernels.interface import Floats


def sample(slots: Slots, plan: Plan, logits: Floats) -> Picks:
    """`logits` has `plan.logits` rows for each of the plan's."""
    picks, scores, end = empty_picks(slots, plan), {}, 0
    for row, count in enumerate(plan.logits.tolist()):
        start, end = end, end + count
        if count and (scored := sample_row(slots, plan, row, logits[start:end], picks)):
            scores[row] = scored
    return picks._replace(scores=scores)


def empty_picks(slots: Slots, plan: Plan) -> Picks:
    shape = rows, _ = len(plan.slots), int(max(plan.picks.max(), plan.steps.max()))
    return Picks(
        np.zeros(shape, np.int32),
        np.zeros(rows, np.int64),
        np.zeros(shape) if plan.with_confidence else None,
        Proposals.empty(rows, 1) if slots.proposes[plan.slots].any() else None,
    )


def sample_row(slots: Slots, plan: Plan, row: int, logits: Floats, picks: Picks) -> list[Score]:
    """Fills in one row of `picks`. Returns its scores, if its request wants them."""
    slot, count = int(plan.slots[row]), int(plan.picks[row])
    sampling, sequence = slots.sampling[slot], slots.tokens[slot]
    length, skipped = int(slots.length[slot]), int(slots.skipped[slot])
    masks, in_prompt = plan.masks.get(row), len(logits) - count
    # For a copy, whose q is one-hot, rejection sampling comes to the same as picking.
    proposed = plan.drafted[row] if plan.proposals and not sampling.greedy else 0

    for index in range(count):
        position, guess = skipped + length + index, int(sequence[length + index])
        history, mask = sequence[: length + index], masks[index] if masks else None
        values = adjust(logits[in_prompt + index], sampling, position, history, mask)
        if plan.proposals and index < proposed:
            proposal = plan.proposals.tokens[row, index], plan.proposals.chances[row, index]
            token = draw.accept_or_resample(values, sampling, position, guess, proposal)
        elif picks.proposals and slots.proposes[slot]:
            token, best, chances = draw.propose(values, sampling, position)
            picks.proposals.tokens[row, 0, : len(best)] = best
            picks.proposals.chances[row, 0, : len(best)] = chances
            if picks.confidences is not None:  # not the token's: it must not decide its own fate
                picks.confidences[row, 0] = chances.max()
        elif picks.confidences is not None and slot >= slots.requests:
            token, picks.confidences[row, 0] = draw.pick_with_confidence(values, sampling, position)
        else:
            token = draw.pick(values, sampling, position)
        picks.tokens[row, index], picks.counts[row] = token, index + 1
        if token != guess:
            break

    if (alternatives := slots.logprobs[slot]) is None:
        return []
    scored = sequence[plan.starts[row] + 1 :][:in_prompt].tolist()
    scored += picks.tokens[row, : picks.counts[row]].tolist()
    pairs = zip(logits, scored, strict=False)
    return [draw.score(values, token, alternatives) for values, token in pairs]
