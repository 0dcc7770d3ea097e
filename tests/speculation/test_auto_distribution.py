"""Under rejection sampling, whole `auto` rounds keep the target's distribution."""

from collections import Counter
from itertools import cycle

import pytest
from msgspec.structs import replace
from scipy.stats import chisquare
from spectre_ray.controller.lengths import lengths
from spectre_ray.speculation.auto import AutoTactics

from spectre_ray.channel.messages import Ask, Reply
from spectre_ray.controller.auto import Auto, Prices
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.plan import Pick, Row
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.speculation.settings import Verification
from tests.speculation.distributions import opening_chances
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
    rates, slopes = cycle([20, 150, 20, 20, 900]), cycle([0, 0, 0.02])

    def prices(self, requests, context, tokens):
        return Prices(next(rates), 0.1, 0.1, [0.0] * 15 * requests)

    def lengths_at_dearer_prices(chances, token_prices):
        slope = next(slopes)
        return lengths(chances, [slope * index for index in range(len(token_prices))])

    monkeypatch.setattr(Auto, "prices", prices)
    monkeypatch.setattr("spectre_ray.speculation.auto.lengths", lengths_at_dearer_prices)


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
    drafts = [row.draft for plan in fleet.nodes["target"].plans for row in plan]
    asked = {(ask.session, ask.round): ask.count for ask in fleet.messages(Ask)}
    replies = fleet.messages(Reply)
    seen = {
        "cut short": sum(len(r.draft) < asked[r.session, r.round] for r in replies),
        "trimmed": sum(len(r.draft) for r in replies) - sum(d.drafted for d in drafts),
        "only copied": sum(d.copied > 0 == d.drafted for d in drafts),
        "extended": sum(d.copied > 0 < d.drafted for d in drafts),
    }
    assert min(seen.values()) > 20, seen
    assert fit(fleet, chances) > 0.01


def test_the_check_notices_a_token_that_decides_whether_it_is_verified(
    tiny, poor, chances, monkeypatch
):
    select = AutoTactics.select

    def up_to_a_second_choice(draft):
        for index, (token, q) in enumerate(zip(draft.tokens, draft.proposals, strict=False)):
            if q.probabilities[q.tokens.index(token)] < max(q.probabilities):
                return draft[:index]
        return draft

    def trim_by_value(self, drafts):
        return {id_: up_to_a_second_choice(draft) for id_, draft in select(self, drafts).items()}

    monkeypatch.setattr(AutoTactics, "select", trim_by_value)
    assert fit(sampled(tiny, poor), chances) < 0.001


def test_a_proposals_confidence_does_not_depend_on_the_token_drawn(tiny):
    engine = make_engine(tiny)
    picks = [
        Pick(replace(SAMPLING, seed=n), 0, propose=True, with_confidence=True) for n in range(30)
    ]
    outcomes = [engine.step([Row("", 0, PROMPT, [0], pick)])[0] for pick in picks]

    assert len({outcome.tokens[0] for outcome in outcomes}) > 1
    assert len({outcome.confidence for outcome in outcomes} - {None}) == 1
