"""Counter-based noise."""

import numpy as np
import pytest

from spectre_ray.kernels.noise import gumbel_argmax, lead, uniform

KEYS = np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64)
CHI_SQUARE_LIMIT = 27.9  # exceeded once in a thousand, with nine degrees of freedom


def chi_square(counts, probabilities):
    expected = counts.sum() * probabilities
    return ((counts - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("spread", [0, 1, 4, 30])
def test_pruning_never_changes_the_winner(spread):
    random = np.random.default_rng(1)
    for key in KEYS[:150]:
        scores = (spread * random.standard_normal(1000)).astype(np.float32)
        scores[random.random(1000) < 0.2] = -np.inf
        noise = -np.log(-np.log([uniform(key, token) for token in range(1000)]))

        assert gumbel_argmax(scores, key) == np.argmax(scores + noise)


def test_picks_follow_the_softmax_and_never_take_a_masked_token():
    scores = np.float32([-np.inf, 2, 1, 0, -1, -2, -3.5, 0.5, 1.5, 2, -0.5, -np.inf])
    counts = np.bincount([gumbel_argmax(scores, key) for key in KEYS], minlength=12)
    weights = np.exp(scores[1:-1])

    assert counts[0] == counts[-1] == 0
    assert chi_square(counts[1:-1], weights / weights.sum()) < CHI_SQUARE_LIMIT


@pytest.mark.parametrize("key", [0, 2**64 - 1])
def test_one_keys_draws_are_uniform(key):
    draws = np.array([uniform(np.uint64(key), index) for index in range(20_000)])

    assert 0 < draws.min() < draws.max() < 1
    assert chi_square(np.bincount((draws * 10).astype(int)), 0.1) < CHI_SQUARE_LIMIT


@pytest.mark.parametrize("temperature", [0.0, 0.6, 1.0])
def test_lead_is_the_winners_softmax_among_the_noised_logits(temperature):
    random = np.random.default_rng(2)
    for key in KEYS[:30]:
        logits = (3 * random.standard_normal(200)).astype(np.float32)
        logits[random.random(200) < 0.2] = -np.inf
        noised = logits - temperature * np.log(-np.log([uniform(key, i) for i in range(200)]))
        expected = 1 / np.exp(noised - noised.max()).sum()

        assert lead(logits, noised.argmax(), key, temperature) == pytest.approx(expected, abs=0.01)


def test_the_only_token_left_leads_by_one():
    assert lead(np.float32([-np.inf, -3, -np.inf]), 1, KEYS[0], 100.0) == 1
