"""The sampler draws from the distribution asked for, and verifying drafts does not change it."""

import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from spectre_ray.engine import sampler, verifier
from spectre_ray.engine.plan import Draft, Pick
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import Draw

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
    counts, expected = Counter(cells[draw] for draw in draws), Counter()
    for key, p in probabilities.items():
        expected[cells[key]] += p * len(draws)
    freedom = len(expected) - 1
    ratio = sum((counts[cell] - mean) ** 2 / mean for cell, mean in expected.items()) / freedom
    variance = 2 / (9 * freedom)
    return (ratio ** (1 / 3) - 1 + variance) / variance**0.5


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_temperature_then_top_k_then_top_p_give_the_textbook_distribution(sampling):
    logits, expected = LOGITS.copy(), distribution(LOGITS, sampling)
    actual = sampler.softmax(sampler.process(logits, sampling))
    draws = [sampler.pick(logits, sampling, position) for position in range(3000)]

    np.testing.assert_allclose(actual, [expected.get(token, 0) for token in range(50)], rtol=1e-5)
    assert misfit(draws, expected) < FITS
    np.testing.assert_array_equal(logits, LOGITS)


@pytest.mark.parametrize(
    "sampling", [Sampling(0), Sampling(2e-5), Sampling(5, top_k=1), Sampling(5, top_p=1e-9)]
)
def test_the_narrowest_settings_always_pick_the_best_token(sampling):
    assert {sampler.pick(LOGITS, sampling, position) for position in range(50)} == {LOGITS.argmax()}


def test_picks_repeat_for_a_seed_and_differ_between_seeds_and_choices():
    def picks(seed, choice):
        sampling = Sampling(2.0, seed=seed, choice=choice)
        return tuple(sampler.pick(LOGITS, sampling, position) for position in range(20))

    pairs = [(7, 0), (8, 0), (7, 1), (-7, 0), (2**64 + 7, 0), (1, 11), (11, 1)]
    assert picks(7, 0) == picks(7, 0)
    assert len({picks(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("sampling", [Sampling(), *SETTINGS], ids=str)
def test_rating_a_pick_does_not_change_it(sampling):
    for position in range(50):
        token, confidence = sampler.pick_with_confidence(LOGITS, sampling, position)

        assert token == sampler.pick(LOGITS, sampling, position)
        assert 0 < confidence <= 1


def test_a_proposal_is_the_very_distribution_that_its_token_is_drawn_from():
    drawn = [sampler.propose(LOGITS, Sampling(3.0), position) for position in range(3000)]
    proposal = drawn[0][1]
    q = dict(zip(proposal.tokens, proposal.probabilities, strict=True))

    assert q == pytest.approx(distribution(LOGITS, Sampling(3.0, top_k=sampler.PROPOSAL_TOKENS)))
    assert misfit([token for token, _ in drawn], q) < FITS


def speculate(drafter, sampling, rejection):
    """Three tokens after token 0, by rounds of two drafts. Also returns each round's length."""
    tokens, lengths = [0], []
    while len(tokens) < 4:
        path, proposals = tokens[-1:], []
        for position in (len(tokens), len(tokens) + 1):
            token, proposal = sampler.propose(drafter[path[-1]], sampling, position)
            path.append(token)
            proposals += [proposal] * rejection
        logits = TARGET[[token if token < len(TARGET) else 0 for token in path]]
        kept = verifier.verify(logits, Pick(sampling, len(tokens), Draft(path[1:], proposals)))
        tokens += kept
        lengths.append(len(kept))
    return tuple(tokens[1:4]), lengths


def rejection_misfit(drafter, sampling):
    runs = [speculate(drafter, replace(sampling, seed=seed), True) for seed in range(3000)]
    assert {length for _, lengths in runs for length in lengths} == {1, 2, 3}
    after = [distribution(row, sampling) for row in TARGET]
    expected = {
        (a, b, c): after[0][a] * after[a][b] * after[b][c]
        for a in after[0]
        for b in after[a]
        for c in after[b]
    }
    return misfit([tokens for tokens, _ in runs], expected)


@pytest.mark.parametrize("drafter", [DRAFTER, PADDED_DRAFTER], ids=["same", "larger vocabulary"])
@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.7, top_p=0.85)], ids=str)
def test_rejection_sampling_keeps_the_targets_joint_distribution(drafter, sampling):
    assert rejection_misfit(drafter, sampling) < FITS


def test_the_distribution_check_catches_a_wrong_residual(monkeypatch):
    monkeypatch.setattr(verifier, "residual", lambda p, q: p)

    assert rejection_misfit(DRAFTER, Sampling(1.0)) > FITS


@pytest.mark.parametrize("shared", [Draw.ACCEPT, Draw.RESIDUAL])
def test_the_distribution_check_catches_a_draw_that_shares_the_drafts_noise(monkeypatch, shared):
    def noise_key(sampling, position, draw):
        return sampler.noise_key(sampling, position, Draw.PICK if draw is shared else draw)

    monkeypatch.setattr(verifier, "noise_key", noise_key)

    assert rejection_misfit(DRAFTER, Sampling(1.0)) > FITS


@pytest.mark.parametrize("rejection", [False, True])
def test_a_twins_drafts_are_all_accepted(rejection):
    for seed in range(100):
        assert speculate(TARGET, Sampling(1.0, seed=seed), rejection)[1] == [3]


@pytest.mark.parametrize("drafter", [DRAFTER, PADDED_DRAFTER], ids=["same", "larger vocabulary"])
def test_shared_noise_gives_each_seed_the_tokens_of_plain_sampling(drafter):
    for seed in range(200):
        sampling, plain = Sampling(1.0, seed=seed), [0]
        for position in (1, 2, 3):
            plain.append(sampler.pick(TARGET[plain[-1]], sampling, position))

        assert speculate(drafter, sampling, rejection=False)[0] == tuple(plain[1:])
