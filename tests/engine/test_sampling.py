"""The sampler draws from the distribution asked for, and verifying drafts does not change it."""

import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from spectre_ray.engine import sampling as draw
from spectre_ray.engine.plan import PROPOSAL_TOKENS, Plan, Proposals
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import sample
from spectre_ray.engine.sampling import Draw, noise_key
from spectre_ray.engine.slots import Slots

LOGITS = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
SETTINGS = [
    Sampling(1.0),
    Sampling(0.5),
    Sampling(2.0, top_k=5),
    Sampling(1.0, top_k=1000),
    Sampling(1.5, top_p=0.7),
    Sampling(2.0, top_k=10, top_p=0.6),
]

# Models whose logits depend on the last token alone: row `t` follows token `t`.
TARGET = np.log(np.float32([[2, 5, 2, 1], [4, 1, 3, 2], [1, 2, 3, 4], [3, 3.5, 1, 2.5]]))
DRAFTER = np.log(np.float32([[6, 3.5, 0.2, 0.3], [6, 2, 1, 1], [4, 3, 2, 1], [5, 1, 3, 1]]))
PADDED_DRAFTER = np.pad(DRAFTER, (0, 40), constant_values=-2)
FITS = 3.5  # in standard deviations


def named(sampling):
    return f"temperature {sampling.temperature}, top-k {sampling.top_k}, top-p {sampling.top_p}"


def distribution(logits, sampling):
    """By the textbook, sharing no code with the sampler."""
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[: sampling.top_k or None]
    weights = {token: math.exp(float(logits[token]) / sampling.temperature) for token in ranked}
    kept = {}
    for token in ranked:
        if sum(kept.values()) < sampling.top_p * sum(weights.values()):
            kept[token] = weights[token]
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


def misfit(draws, probabilities):
    """Pearson's chi-square as a standard normal score (Wilson and Hilferty)."""
    if not set(draws) <= set(probabilities):
        return math.inf
    cells = {key: key if p * len(draws) >= 5 else "rare" for key, p in probabilities.items()}
    counts, expected = Counter(cells[each] for each in draws), Counter()
    for key, p in probabilities.items():
        expected[cells[key]] += p * len(draws)
    freedom = len(expected) - 1
    ratio = sum((counts[cell] - mean) ** 2 / mean for cell, mean in expected.items()) / freedom
    variance = 2 / (9 * freedom)
    return (ratio ** (1 / 3) - 1 + variance) / variance**0.5


@pytest.mark.parametrize("sampling", SETTINGS, ids=named)
def test_temperature_then_top_k_then_top_p_give_the_textbook_distribution(sampling):
    logits, expected = LOGITS.copy(), distribution(LOGITS, sampling)
    actual = draw.softmax(draw.process(logits, sampling))
    draws = [draw.pick(logits, sampling, position) for position in range(3000)]

    np.testing.assert_allclose(actual, [expected.get(token, 0) for token in range(50)], rtol=1e-5)
    assert misfit(draws, expected) < FITS
    np.testing.assert_array_equal(logits, LOGITS)


@pytest.mark.parametrize(
    "sampling", [Sampling(0), Sampling(2e-5), Sampling(5, top_k=1), Sampling(5, top_p=1e-9)]
)
def test_the_narrowest_settings_always_pick_the_best_token(sampling):
    assert {draw.pick(LOGITS, sampling, position) for position in range(50)} == {LOGITS.argmax()}


def test_picks_repeat_for_a_seed_and_differ_between_seeds_and_choices():
    def picks(seed, choice):
        sampling = Sampling(2.0, seed=seed, choice=choice)
        return tuple(draw.pick(LOGITS, sampling, position) for position in range(20))

    pairs = [(7, 0), (8, 0), (7, 1), (-7, 0), (2**64 + 7, 0), (1, 11), (11, 1)]
    assert picks(7, 0) == picks(7, 0)
    assert len({picks(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("sampling", [Sampling(), *SETTINGS], ids=named)
def test_rating_a_pick_does_not_change_it(sampling):
    for position in range(50):
        token, confidence = draw.pick_with_confidence(LOGITS, sampling, position)

        assert token == draw.pick(LOGITS, sampling, position)
        assert 0 < confidence <= 1


def test_a_proposal_is_the_very_distribution_that_its_token_is_drawn_from():
    drawn = [draw.propose(LOGITS, Sampling(3.0), position) for position in range(3000)]
    _, tokens, chances = drawn[0]
    q = dict(zip(tokens.tolist(), chances.tolist(), strict=True))

    assert q == pytest.approx(distribution(LOGITS, Sampling(3.0, top_k=PROPOSAL_TOKENS)))
    assert misfit([token for token, *_ in drawn], q) < FITS


def speculate(drafter, sampling, seeds, rejection):
    """Three tokens after token 0 for each seed, as one batch, by rounds of two drafts.

    Also returns every row's length in every round.
    """
    slots, lengths = Slots(requests=seeds, window=8), []
    for seed in range(seeds):
        slots.occupy(seed, [0], replace(sampling, seed=seed))
    while len(rows := (slots.length[:seeds] < 4).nonzero()[0]):
        settled, ones = slots.length[rows], np.ones_like(rows)
        proposals, slots.proposes[rows] = Proposals.empty(len(rows), 2), True
        for step in range(2):
            slots.computed[rows] = slots.length[rows] - 1
            plan = Plan.of(slots, rows, ones)
            picks = sample(slots, plan, drafter[slots.read(rows, plan.starts, ones)])
            plan.advance(slots, picks)
            for kept, new in zip(proposals, picks.proposals, strict=True):
                kept[:, step] = new[:, 0]

        slots.length[rows], slots.proposes[rows] = settled, False
        plan = Plan(rows, settled - 1, 3 * ones, 3 * ones, 2 * ones, 3 * ones, ones)
        plan = plan._replace(proposals=proposals if rejection else None)
        path = slots.read(rows, plan.starts, plan.counts)
        picks = sample(slots, plan, TARGET[np.where(path < len(TARGET), path, 0)])
        plan.advance(slots, picks)
        lengths += picks.counts.tolist()
    return list(map(tuple, slots.tokens[:seeds, 1:4].tolist())), lengths


def rejection_misfit(drafter, sampling):
    runs, lengths = speculate(drafter, sampling, 2000, rejection=True)
    assert set(lengths) == {1, 2, 3}
    after = [distribution(row, sampling) for row in TARGET]
    expected = {
        (a, b, c): after[0][a] * after[a][b] * after[b][c]
        for a in after[0]
        for b in after[a]
        for c in after[b]
    }
    return misfit(runs, expected)


@pytest.mark.parametrize(
    ("drafter", "sampling"),
    [(DRAFTER, Sampling(1.0)), (PADDED_DRAFTER, Sampling(0.7, top_p=0.85))],
    ids=["same vocabulary", "larger vocabulary and top-p"],
)
def test_rejection_sampling_keeps_the_targets_joint_distribution(drafter, sampling):
    assert rejection_misfit(drafter, sampling) < FITS


def test_the_distribution_check_catches_a_wrong_residual(monkeypatch):
    monkeypatch.setattr(draw, "residual", lambda p, q: p)

    assert rejection_misfit(DRAFTER, Sampling(1.0)) > FITS


@pytest.mark.parametrize("shared", [Draw.ACCEPT, Draw.RESIDUAL])
def test_the_distribution_check_catches_a_draw_that_shares_the_drafts_noise(monkeypatch, shared):
    def shared_key(sampling, position, stream):
        return noise_key(sampling, position, Draw.PICK if stream is shared else stream)

    monkeypatch.setattr(draw, "noise_key", shared_key)

    assert rejection_misfit(DRAFTER, Sampling(1.0)) > FITS


@pytest.mark.parametrize("rejection", [False, True])
def test_a_twins_drafts_are_all_accepted(rejection):
    assert speculate(TARGET, Sampling(1.0), 100, rejection)[1] == [3] * 100


@pytest.mark.parametrize("drafter", [DRAFTER, PADDED_DRAFTER], ids=["same", "larger vocabulary"])
def test_shared_noise_gives_each_seed_the_tokens_of_plain_sampling(drafter):
    runs, lengths = speculate(drafter, Sampling(1.0), 200, rejection=False)
    assert set(lengths) == {1, 2, 3}
    for seed, run in enumerate(runs):
        sampling, plain = Sampling(1.0, seed=seed), [0]
        for position in (1, 2, 3):
            plain.append(draw.pick(TARGET[plain[-1]], sampling, position))

        assert run == tuple(plain[1:])
