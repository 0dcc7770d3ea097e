"""Under rejection sampling, whole `auto` rounds keep the target's distribution."""

from collections import Counter
from itertools import cycle

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import chisquare

from spectre_ray.channel.messages import GRADES, Ask, Cutoff, Reply
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import Drafting, RoundPlan
from spectre_ray.controller.selection import select
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.speculation.settings import Verification
from tests.speculation.distributions import opening_chances, propose
from tests.support.memory_fleet import make_engine, paired

# Three possible tokens, and a prompt made of them, so that there is always something to copy.
# Each model keeps its own best two. A bias is largest, and so seen soonest, where those differ.
LETTERS = [130, 131, 132]
PROMPT = [130, 131, 132, 130, 132, 131]
SAMPLING = Sampling(4.0, top_k=2, logit_bias=dict.fromkeys(LETTERS, 30.0))
COUNTED, SAMPLES = 4, 1000


@pytest.fixture(scope="module")
def chances(tiny):
    return opening_chances(make_engine(tiny), PROMPT, SAMPLING, COUNTED)


@pytest.fixture(autouse=True)
def varied_prices(monkeypatch):
    """So that rounds of every kind occur, whatever the costs that would be learnt."""
    step_prices, slopes = cycle([0, 0.5, 0, 1.5, 100]), cycle([0, 0, 0.02])
    waits_and_look_aheads = cycle([(3, 0)] * 5 + [(0, 0), (3, 3)])

    def plan(self, state):
        chances, shares = np.linspace(0.2, 0.9, GRADES), np.full(GRADES, 1 / GRADES)
        cutoff = Cutoff(3, chances, shares, token_price=0.1, step_price=next(step_prices))
        drafting = Drafting(*next(waits_and_look_aheads), cutoff)
        prices = next(slopes) * np.arange(state.draft_budget, dtype=np.float64)
        return RoundPlan(dict.fromkeys(self.estimates.drafters, drafting), prices, copies=True)

    def prefill(self, lease_id, state, of):
        return of.room > 0, of.room < 0

    monkeypatch.setattr(Controller, "plan", plan)
    monkeypatch.setattr(Controller, "prefill", prefill)


def sampled(tiny, drafter):
    fleet, target, _ = paired(
        make_engine(tiny, max_batch_tokens=256, max_running_requests=16),
        make_engine(drafter, int8_copy=True, max_batch_tokens=256),
        policy=Policy.AUTO,
        verification=Verification.REJECTION,
    )
    for seed in range(SAMPLES):
        sampling = replace(SAMPLING, seed=seed)
        target.submit(Request(str(seed), PROMPT, COUNTED + 1, sampling, ignore_eos=True))
    fleet.run()
    return fleet


def fit(fleet, chances):
    """The p-value of the answers' joint counts, with the rare ones in one cell."""
    cells = {key: key if SAMPLES * p >= 5 else "rare" for key, p in chances.items()}
    counts = Counter(cells[tuple(fleet.answer(id_).tokens[:COUNTED])] for id_ in fleet.outputs)
    means = Counter()
    for key, p in chances.items():
        means[cells[key]] += SAMPLES * p
    return chisquare([counts[cell] for cell in means], list(means.values()))[1]


def test_cut_trimmed_and_copied_drafts_keep_the_distribution(tiny, poor, chances):
    fleet = sampled(tiny, poor)
    rows = [row for plan in fleet.nodes["target"].plans for row in plan]
    asked = {
        (ask.round, session): count
        for ask in fleet.messages(Ask)
        for session, count in zip(ask.sessions, ask.counts, strict=True)
    }
    waited_for = {ask.round for ask in fleet.messages(Ask) if ask.cutoff}
    made = {
        (reply.round, session): count
        for reply in fleet.messages(Reply)
        for session, count in zip(reply.sessions, reply.counts, strict=True)
    }
    offered = sum(count for (round_, _), count in made.items() if round_ in waited_for)
    seen = {
        "cut short": sum(count < asked[key] for key, count in made.items()),
        "looked ahead": sum(round_ not in waited_for for round_, _ in made),
        "trimmed": offered - sum(row.drafted for row in rows),
        "only copied": sum(row.copied > 0 == row.drafted for row in rows),
        "extended": sum(row.copied > 0 < row.drafted for row in rows),
    }
    assert min(seen.values()) > 20, seen
    assert fit(fleet, chances) > 0.01


def test_the_check_notices_a_token_that_decides_whether_it_is_verified(
    tiny, poor, chances, monkeypatch
):
    def up_to_a_second_choice(*arguments):
        if not ((drafts := select(*arguments)) and drafts.proposals):
            return drafts
        tokens, q = drafts.proposals
        is_second = (q * (tokens == drafts.tokens[..., None])).sum(axis=2) < q.max(axis=2)
        first_choices = (~is_second).cumprod(axis=1).sum(axis=1)
        return drafts._replace(counts=np.minimum(drafts.counts, first_choices))

    monkeypatch.setattr("spectre_ray.speculation.target.select", up_to_a_second_choice)
    assert fit(sampled(tiny, poor), chances) < 0.001


def test_a_proposals_confidence_does_not_depend_on_the_token_drawn(tiny):
    engine = make_engine(tiny)
    picks = [propose(engine, PROMPT, replace(SAMPLING, seed=seed)) for seed in range(30)]

    assert len({each.tokens[0, 0] for each in picks}) > 1
    assert len({each.confidences[0, 0] for each in picks} - {0}) == 1
