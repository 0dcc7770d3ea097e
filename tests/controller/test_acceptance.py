"""Chances of acceptance are learnt by grade, by source and by request."""

import random

import pytest

from spectre_ray.controller.acceptance import Acceptance, Belief

START = (0.25, 0.5, 0.75, 0.95)


def teach(source, request, chances, count, weights=None):
    chance = random.Random(0)
    for grade in chance.choices(range(len(chances)), weights, k=count):
        source.observe(request, grade, chance.random() < chances[grade])


def test_each_grades_chance_and_share_are_learnt():
    source, request = Acceptance(START), Belief()
    chances, shares = [0.6, 0.2, 0.9, 0.5], [0.4, 0.3, 0.2, 0.1]
    teach(source, request, chances, 2000, shares)

    assert source.odds(request).chances == pytest.approx(chances, abs=0.12)
    assert source.odds(request).shares == pytest.approx(shares, abs=0.07)


def test_a_useless_source_is_found_out_within_forty_tokens():
    source = Acceptance(START)
    teach(source, Belief(), [0] * 4, 40)
    assert source.odds(Belief()).mean < 0.15


def test_a_source_that_is_always_unsure_and_wrong_gets_no_credit_for_grades_it_never_gives():
    source, request = Acceptance(START), Belief()
    teach(source, request, [0], 60)
    assert source.odds(request).mean < 0.08  # what a SmolLM2-135M step costs the 1.7B


def test_a_hard_request_is_trusted_less_than_the_next():
    source, hard = Acceptance(START), Belief()
    for _ in range(20):
        teach(source, Belief(), START, 50)
    teach(source, hard, [0] * 4, 20)

    assert source.odds(Belief()).mean > 1.5 * source.odds(hard).mean


def test_after_doubt_a_few_tokens_outweigh_a_long_history():
    def recovered(doubts):
        source, request = Acceptance(START), Belief()
        teach(source, request, [0] * 4, 300)
        if doubts:
            source.doubt()
        teach(source, request, [1] * 4, 2)
        return source.odds(request).mean

    assert recovered(doubts=True) > 3 * recovered(doubts=False)


@pytest.mark.parametrize("chance", [0, 1])
def test_no_history_makes_a_chance_certain(chance):
    source, request = Acceptance(START), Belief()
    teach(source, request, [chance] * 4, 10_000)
    assert all(0 < each < 1 for each in source.odds(request).chances)
    assert sum(source.odds(request).shares) == pytest.approx(1)
