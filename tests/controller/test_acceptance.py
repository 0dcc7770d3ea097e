"""Chances of acceptance are learnt by grade, by source and by request."""

import numpy as np
import pytest

from spectre_ray.controller.acceptance import Acceptance

START, SLOTS = (0.25, 0.5, 0.75, 0.95), 128
FIRST, OTHER = np.array([0]), np.array([SLOTS - 1])
both_paces = pytest.mark.parametrize("at_once", [4, 400], ids=["one row", "a large batch"])


def teach(source, rows, chances, count, weights=None, at_once=1):
    chance = np.random.default_rng(0)
    grades = chance.choice(len(chances), count, p=weights).astype(np.uint8)
    accepted, rows = chance.random(count) < np.array(chances)[grades], np.resize(rows, count)
    for start in range(0, count, at_once):
        source.observe(*(each[start : start + at_once] for each in (rows, grades, accepted)))


def mean(source, rows):
    return source.by_grade(rows) @ source.shares


@both_paces
def test_each_grades_chance_and_share_are_learnt(at_once):
    source, rows = Acceptance(START, SLOTS), np.arange(at_once // 4)
    chances, shares = [0.6, 0.2, 0.9, 0.5], [0.4, 0.3, 0.2, 0.1]
    teach(source, rows, chances, 4000, shares, at_once)

    assert source.by_grade(rows) == pytest.approx(chances, abs=0.12)
    assert source.shares == pytest.approx(shares, abs=0.07)


def test_a_useless_source_is_found_out_within_forty_tokens():
    source = Acceptance(START, SLOTS)
    teach(source, FIRST, [0] * 4, 40)
    assert mean(source, OTHER) < 0.15


def test_a_source_that_is_always_unsure_and_wrong_gets_no_credit_for_grades_it_never_gives():
    source = Acceptance(START, SLOTS)
    teach(source, FIRST, [0], 60)
    assert mean(source, FIRST) < 0.08  # what a SmolLM2-135M step costs the 1.7B


def test_a_hard_request_is_trusted_less_than_the_next_in_its_slot_or_another():
    source = Acceptance(START, SLOTS)
    for row in range(1, 21):
        teach(source, [row], START, 50, at_once=2)
    teach(source, FIRST, [0] * 4, 20)
    assert mean(source, OTHER) > 1.5 * mean(source, FIRST)
    hard, other = source.chances(np.array([0, SLOTS - 1]), np.array([[1, 3]] * 2, np.uint8))
    assert hard == pytest.approx(source.by_grade(FIRST)[[1, 3]])
    assert other == pytest.approx(source.by_grade(OTHER)[[1, 3]])

    source.forget(FIRST)
    assert mean(source, FIRST) == mean(source, OTHER)


def test_after_doubt_a_few_tokens_outweigh_a_long_history():
    def recovered(doubts):
        source = Acceptance(START, SLOTS)
        teach(source, FIRST, [0] * 4, 300)
        if doubts:
            source.doubt()
        teach(source, FIRST, [1] * 4, 2)
        return mean(source, FIRST)

    assert recovered(doubts=True) > 3 * recovered(doubts=False)


@both_paces
@pytest.mark.parametrize("chance", [0, 1])
def test_no_history_makes_a_chance_certain(chance, at_once):
    source = Acceptance(START, SLOTS)
    teach(source, FIRST, [chance] * 4, 500 * at_once, at_once=at_once)
    assert all(0 < each < 1 for each in source.by_grade(FIRST))
    assert source.shares.sum() == pytest.approx(1)
