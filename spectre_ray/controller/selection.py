"""Chooses what a pass verifies, from what drafters and copying have offered."""

import numpy as np

from spectre_ray.controller.estimates import Estimates
from spectre_ray.controller.rounds import Draft, Exchange, RoundPlan
from spectre_ray.engine.plan import Drafts, Proposals
from spectre_ray.engine.slots import COLUMNS, Ints, Reals

_SURE_COPY = 0.85  # a copy this likely is not worth waiting to improve on
_DOUBTFUL_COPY = 0.5  # one less likely would mostly void the look-ahead behind it


def sure_copies(estimates: Estimates, copy: Draft) -> Ints:
    """The rows that need no drafter this round."""
    return copy.rows[estimates.copying.chances(copy.rows, copy.grades[:, :1])[:, 0] >= _SURE_COPY]


def select(
    estimates: Estimates,
    choice: RoundPlan,
    exchanges: list[Exchange],
    copy: Draft | None,
    room: Ints,
) -> Drafts | None:
    """A drafter's tokens come first. A copy that agrees with them may go on from their end."""
    prices, slots = choice.prices, len(room)
    offers = [(each.lease_id, each.draft) for each in exchanges if each.draft]
    width = max((draft.tokens.shape[1] for _, draft in offers), default=0)
    if prices is not None and not len(prices):
        return None
    if copy and prices is not None:
        copy_chances = estimates.copying.chances(copy.rows, copy.grades)
        if any(each.ahead for each in choice.drafting.values()):
            copy_chances *= copy_chances >= _DOUBTFUL_COPY
        if (copy_chances[:, 0] > prices[0]).any():
            width = max(width, copy.tokens.shape[1])
        else:
            copy = None
    if not width:
        return None

    tokens, chances = np.zeros((slots, width), np.int32), np.zeros((slots, width))
    drafted, proposals = np.zeros(slots, np.int64), None
    for lease_id, draft in offers:
        part = draft.rows, slice(draft.tokens.shape[1])
        tokens[part], drafted[draft.rows] = draft.tokens, draft.counts
        if prices is not None:
            chances[part] = estimates.drafters[lease_id].acceptance.chances(
                draft.rows, draft.grades
            )
        if draft.proposals:
            proposals = proposals or Proposals.empty(slots, width)
            proposals.put(draft.rows, draft.proposals)

    counts = drafted.copy()
    if copy:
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
