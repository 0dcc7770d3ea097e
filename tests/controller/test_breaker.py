"""The circuit breaker opens after C_max misses in a row, holds for H rounds, then probes."""

import pytest

from spectre_ray.controller.breaker import Breaker, BreakerState, patience_s


def states(events):
    """The state after each of a (m)iss, (r)eply or (.) round, with C_max 3 and H 2."""
    breaker = Breaker(max_misses=3, hold_rounds=2)
    count = {"m": lambda: breaker.count_miss("late"), "r": breaker.count_reply}
    count["."] = breaker.count_round
    seen = []
    for event in events:
        count[event]()
        seen.append(breaker.state)
    return seen


def test_only_misses_in_a_row_open_it():
    assert states("mmrm.mm") == [BreakerState.CLOSED] * 6 + [BreakerState.OPEN]


def test_it_probes_after_the_hold():
    assert states("mmm..")[-2:] == [BreakerState.OPEN, BreakerState.PROBING]


def test_one_missed_probe_reopens_it_for_a_whole_hold():
    assert states("mmm..m..")[-3:] == [BreakerState.OPEN, BreakerState.OPEN, BreakerState.PROBING]


def test_an_answered_probe_closes_it():
    assert states("mmm..rmm")[-3:] == [BreakerState.CLOSED] * 3


def test_patience_follows_measured_latency_up_to_little_more_than_a_pass():
    quick, slow, stuck, unknown = (patience_s(s, pass_s=1.0) for s in (0.004, 0.08, 60, None))
    assert 0.004 < quick < slow < stuck == unknown <= 1.25


@pytest.mark.parametrize("expected_s", [0.005, 60, None])
def test_at_a_gpus_pace_patience_is_tens_of_milliseconds(expected_s):
    assert 0.02 <= patience_s(expected_s, pass_s=0.02) <= 0.065
