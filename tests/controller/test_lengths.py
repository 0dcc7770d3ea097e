"""A draft goes as far as its tokens are worth their prices."""

from itertools import product
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st
from spectre_ray.controller.lengths import NO_OUTLOOK, lengths, outlook

from spectre_ray.controller.acceptance import Odds

chance = st.floats(0, 1)
rows = st.lists(st.lists(chance, max_size=4), min_size=1, max_size=3)
prices = st.lists(chance, min_size=12, max_size=12)
EVEN = Odds([0.5], [1.0])


@given(rows, prices.map(sorted))
def test_no_other_lengths_gain_more_at_rising_prices(chances, prices):
    def gain(kept):
        reaches = [
            prod(row[: i + 1]) for row, n in zip(chances, kept, strict=True) for i in range(n)
        ]
        return sum(reaches) - sum(prices[: sum(kept)])

    best = max(map(gain, product(*(range(len(row) + 1) for row in chances))))
    assert gain(lengths(chances, prices)) == pytest.approx(best)


@given(rows, prices, st.lists(chance, max_size=4))
def test_what_follows_a_token_has_no_say_in_whether_it_is_verified(chances, prices, others):
    """What follows depends on the token's value, so a say would bias rejection sampling."""
    first, *rest = chances
    for count in range(1, len(first) + 1):
        changed = lengths([first[:count] + others, *rest], prices)
        assert (changed[0] >= count) == (lengths(chances, prices)[0] >= count)


def test_a_sure_token_does_not_carry_the_doubtful_one_before_it():
    assert lengths([[0.3, 1.0, 1.0]], [0.4, 0.0, 0.0]) == [0]


def test_a_step_is_taken_while_the_reach_covers_its_price_and_its_tokens():
    floors, gain = outlook(EVEN, [0.05] * 9, [0.1] * 4, rows=1)
    assert floors == pytest.approx([0.15 / 0.5] * 4)
    assert gain == pytest.approx((0.5 - 0.15) + (0.25 - 0.15))


def test_a_draft_ends_where_the_pass_stops_being_flat():
    assert len(outlook(EVEN, [0, 0, 0, 0.9], [0.01] * 9, rows=1).floors) == 3


def test_a_step_too_dear_for_one_row_pays_when_rows_share_it():
    assert outlook(EVEN, [0.0], [0.6] * 4, rows=1) == NO_OUTLOOK
    assert outlook(EVEN, [0.0], [0.6] * 4, rows=4).gain > 0


def test_a_step_pays_for_its_chance_of_a_sure_token_where_an_average_one_would_not():
    mixed = Odds([0.05, 0.95], [0.5, 0.5])
    assert outlook(EVEN, [0.6], [0.05] * 4, rows=1) == NO_OUTLOOK
    assert outlook(mixed, [0.6], [0.05] * 4, rows=1).gain > 0
