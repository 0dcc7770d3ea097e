"""A draft goes as far as its tokens are worth their prices."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spectre_ray.controller import selection

chance = st.floats(0, 1)
rows = st.lists(st.lists(chance, max_size=4), min_size=1, max_size=3)
prices = st.lists(chance, min_size=12, max_size=12)


def lengths(chances, prices):
    table = np.array([[*row, *[0.0] * 8][:8] for row in chances])
    return selection.lengths(table.cumprod(axis=1), np.array(prices)).tolist()


@given(rows, prices.map(sorted))
def test_no_other_lengths_gain_more_at_rising_prices(chances, prices):
    def gain(kept):
        reaches = [
            prod(row[: i + 1]) for row, n in zip(chances, kept, strict=True) for i in range(n)
        ]
        return sum(reaches) - sum(prices[: sum(kept)])

    best = max(map(gain, product(*(range(len(row) + 1) for row in chances))))
    assert gain(lengths(chances, prices)) == pytest.approx(best, abs=1e-9)


@example([[0.5, 0.0]], [0.4, 0.6], [1.0])
@example([[0.5, 0.0], [0.6]], [0.1, 0.55, 0.0], [0.9])
@given(rows, prices, st.lists(chance, max_size=4))
def test_what_follows_a_token_has_no_say_in_whether_it_is_verified(chances, prices, others):
    """What follows depends on the token's value, so a say would bias rejection sampling."""
    first, *rest = chances
    for count in range(1, len(first) + 1):
        changed = lengths([first[:count] + others, *rest], prices)
        assert (changed[0] >= count) == (lengths(chances, prices)[0] >= count)


def test_a_sure_token_does_not_carry_the_doubtful_one_before_it():
    assert lengths([[0.3, 1.0, 1.0]], [0.4, 0.0, 0.0]) == [0]


def test_rows_that_tie_fill_the_places_that_there_are():
    assert sorted(lengths([[0.9, 0.9]] * 4, [0.1] * 6)) == [1, 1, 2, 2]
    assert lengths([[0.9]], []) == [0]
