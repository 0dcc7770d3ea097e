"""Any part of a draft knows which of its tokens were copied."""

from itertools import combinations_with_replacement

import pytest

from spectre_ray.engine.plan import Draft, Proposal


def draft_of(tokens):
    """Tokens below 10 are a drafter's, and the rest are copied."""
    drafted = [token for token in tokens if token < 10]
    proposals = [Proposal([token], [1.0]) for token in drafted]
    return Draft(tokens, proposals, [token / 10 for token in drafted], len(tokens) - len(drafted))


@pytest.mark.parametrize("tokens", [[], [1, 2], [11, 12], [1, 2, 3, 11, 12]], ids=str)
def test_a_slice_keeps_each_token_with_its_source_proposal_and_confidence(tokens):
    for start, stop in combinations_with_replacement(range(7), 2):
        assert draft_of(tokens)[start:stop] == draft_of(tokens[start:stop])
