"""The circuit breaker opens after C_max misses in a row, holds for H rounds, then probes."""

from spectre_ray.controller.breaker import Breaker, BreakerState


def states(events):
    """The state after each of a (m)iss, (r)eply or (.) round, with C_max 3 and H 2."""
    breaker = Breaker(max_misses=3, hold_rounds=2)
    count = {"m": breaker.count_miss, "r": breaker.count_reply, ".": breaker.count_round}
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
