"""Chooses what a pass verifies, from what drafters and copying have offered."""

from typing import NamedTuple

import numpy as np

from spectre_ray.controller.estimates import Estimates
from spectre_ray.controller.rounds import Copy, Draft, Exchange, RoundPlan
from spectre_ray.engine.plan import Drafts, Proposals
from spectre_ray.engine.slots import COLUMNS, Ints, Reals

_SURE_COPY = 0.85  # a copy this likely is not worth waiting to improve on
_DOUBTFUL_COPY = 0.5  # one less likely would mostly void the look-ahead behind it
_LEAST_COPY_GAIN = 0.005  # tokens for each row, or the host's time for copies would outweigh them


class Copies(NamedTuple):
    draft: Draft
    chances: Reals  # of its tokens

    @property
    def sure_rows(self) -> Ints:
        """Those that need no drafter this round."""
        return self.draft.rows[self.chances[:, 0] >= _SURE_COPY]


def appraise(estimates: Estimates, choice: RoundPlan, copy: Copy, rows: int) -> Copies | None:
    """Unless they would add next to nothing to the pass."""
    if not copy or choice.prices is None:
        return None
    parts = [
        (*each[:4], estimates.copying[text].chances(each.rows, each.grades))
        for text, each in copy.items()
    ]
    which, tokens, counts, grades, chances = map(np.concatenate, zip(*parts, strict=True))
    if any(each.ahead for each in choice.drafting.values()):
        chances *= chances >= _DOUBTFUL_COPY
    gain = np.maximum(chances[:, 0] - choice.prices[0], 0).sum()
    return (
        Copies(Draft(which, tokens, counts, grades), chances)
        if gain > _LEAST_COPY_GAIN * rows
        else None
    )


def select(
    estimates: Estimates,
    choice: RoundPlan,
    exchanges: list[Exchange],
    copies: Copies | None,
    room: Ints,
) -> Drafts | None:
    """A drafter's tokens come first. A copy that agrees with them may go on from their end."""
    prices, slots = choice.prices, len(room)
    offers = [(each.lease_id, each.draft) for each in exchanges if each.draft]
    drafts = [draft for _, draft in offers] + ([copies.draft] if copies else [])
    if not drafts or (prices is not None and not len(prices)):
        return None

    width = max(draft.tokens.shape[1] for draft in drafts)
    tokens, chances = np.zeros((slots, width), np.int32), np.zeros((slots, width))
    drafted = np.zeros(slots, np.int64)
    proposals = Proposals.empty(slots, width) if any(d.proposals for d in drafts) else None
    for lease_id, draft in offers:
        part = draft.rows, slice(draft.tokens.shape[1])
        tokens[part], drafted[draft.rows] = draft.tokens, draft.counts
        if prices is not None:
            chances[part] = estimates.drafters[lease_id].acceptance.chances(
                draft.rows, draft.grades
            )
        if proposals:
            proposals.put(draft.rows, draft.proposals or Proposals.certain(draft.tokens))

    counts = drafted.copy()
    if copies:
        copy, copy_chances = copies
        part = copy.rows, slice(copy.tokens.shape[1])
        is_free = COLUMNS[part[1]] >= drafted[copy.rows, None]
        agrees = (is_free | (tokens[part] == copy.tokens)).all(axis=1)
        tokens[part] = np.where(is_free, copy.tokens, tokens[part])
        chances[part] = np.where(is_free, copy_chances, chances[part])
        counts[copy.rows] = np.maximum(drafted[copy.rows], copy.counts * agrees)
    counts = np.minimum(counts, room)
    if prices is not None:
        counts = lengths((chances * (COLUMNS[:width] < counts[:, None])).cumprod(axis=1), prices)
    return Drafts(tokens, counts, drafted, proposals)


def lengths(reach: Reals, prices: Reals) -> Ints:
    """How much of each row's draft to verify: the best reach first, until one is not worth it.

    A token is decided on by those of at least its reach, so never by a later one of its row. Thus
    its own value has no say in whether it is verified, which rejection sampling needs.
    """
    reach = reach * (1 - 1e-14 * np.arange(reach.size)).reshape(reach.shape)  # so that none tie
    floor = prices[0] if len(prices) else 1.0
    ranked = np.sort(reach[reach > floor])[::-1]
    is_worth = ranked[: len(prices)] > prices[: len(ranked)]
    taken = np.count_nonzero(np.logical_and.accumulate(is_worth))
    kept: Ints = (reach > (ranked[taken] if taken < len(ranked) else floor)).sum(axis=1)
    return kept
