"""A plan that cuts a draft still knows which of its tokens were copied, and their proposals."""

import numpy as np
import pytest

from spectre_ray.engine.plan import Drafts, Proposals
from tests.engine.driving import advance
from tests.support.memory_fleet import make_request, plan_rows, scripted_engine


@pytest.mark.parametrize("tokens", [[], [1, 2], [11, 12], [1, 2, 3, 11, 12]], ids=str)
def test_a_cut_draft_keeps_each_token_with_its_source_and_proposal(tokens):
    """Tokens below 10 are a drafter's, and the rest are copied."""
    engine = scripted_engine(max_running_requests=2)
    engine.add(make_request(0))
    engine.add(make_request(1))
    advance(engine)
    engine.remove("r0")  # so that the plan's first row is not the first slot
    table, proposals = np.zeros((2, 5), np.int32), Proposals.empty(2, 5)
    table[1, : len(tokens)] = proposals.tokens[1, : len(tokens), 0] = tokens
    drafted = sum(token < 10 for token in tokens)
    drafts = Drafts(table, np.array([0, len(tokens)]), np.array([0, drafted]), proposals)

    for kept in range(7):
        plan = engine.scheduler.plan(1 + kept, drafts)
        (row,) = plan_rows(engine, plan)

        assert row.draft == tokens[:kept]
        assert row.drafted == sum(token < 10 for token in row.draft)
        assert plan.proposals.tokens[0, : row.drafted, 0].tolist() == row.draft[: row.drafted]
