"""A cost curve is learnt from noisy timings, and stays sane whatever they are."""

import math
import random

import pytest

from spectre_ray.controller.cost import CostCurve, Work

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def kinked(tokens):
    return 0.1 + 0.02 * max(0, tokens - 4)


def taught(cost=kinked, count=600, curve=None, outliers=0.0):
    curve, chance = curve or CostCurve(noise=0.08), random.Random(0)
    for _ in range(count):
        tokens, stall = chance.randint(1, 16), 10 if chance.random() < outliers else 1
        curve.observe(Work(tokens), cost(tokens) * chance.gauss(1, 0.05) * stall)
    return curve


def shape(curve):
    return [curve.seconds(Work(tokens)) for tokens in (1, 4, 8, 16)]


@pytest.mark.parametrize("outliers", [0, 0.03])
def test_a_kinked_curve_is_learnt_through_noise_and_stalls(outliers):
    curve = taught(outliers=outliers)
    costs = curve.token_seconds(after=1, count=15, context=0)

    assert shape(curve) == pytest.approx([kinked(n) for n in (1, 4, 8, 16)], rel=0.12)
    assert sum(costs[:3]) < 0.01
    assert 0.6 * 0.24 < sum(costs[3:]) < 0.24  # quoted low, so that it is tried


@pytest.mark.parametrize("factor", [0.7, 2])
def test_the_whole_curve_follows_the_machines_speed_from_passes_of_one_size(factor):
    curve = taught()
    before = shape(curve)
    for _ in range(40):
        curve.observe(Work(8), factor * kinked(8))
    assert shape(curve) == pytest.approx([factor * seconds for seconds in before], rel=0.2)


def test_after_doubt_one_timing_sets_the_level():
    curve = taught()
    curve.doubt()
    curve.observe(Work(8), kinked(8) / 3)
    assert curve.seconds(Work(8)) == pytest.approx(kinked(8) / 3, rel=0.1)


def test_a_flat_curve_is_learnt_when_the_first_pass_was_a_long_prefill():
    curve, chance = CostCurve(noise=0.08), random.Random(0)
    curve.observe(Work(80), 0.1)
    for _ in range(50):
        curve.observe(Work(chance.randint(12, 24)), 0.1)
    assert curve.seconds(Work(8)) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize("overlap_s", [0, 0.01])
def test_what_a_drafter_beside_it_costs_a_pass_is_learnt_from_a_wrong_start(overlap_s):
    curve = taught(count=50)
    curve.expect_overlap(0.01 - overlap_s, deviation=0.005)
    for steps in [0, 5] * 50:
        curve.observe(Work(4, overlap=steps), kinked(4) + steps * overlap_s)
    assert curve.overlap_seconds()[0] == pytest.approx(overlap_s, abs=0.002)


TIMINGS = {
    "steady": lambda chance: (Work(1, 500, 500), 0.1),
    "zero": lambda chance: (Work(chance.randint(1, 8)), 0.0),
    "wild": lambda chance: (
        Work(n := chance.randint(1, 2000), c := chance.randint(n, 10**5), n * c, chance.random()),
        chance.choice([0.0, 10 ** chance.uniform(-6, 2)]),
    ),
}


@pytest.mark.parametrize("timings", TIMINGS)
def test_no_run_of_timings_makes_a_cost_negative_or_nan(timings):
    curve, chance = CostCurve(noise=0.08), random.Random(0)
    for index in range(10_000):
        curve.observe(*TIMINGS[timings](chance))
        if index % 100 == 0:
            assert 0 < curve.seconds(Work(3, 100, 300)) < math.inf
            costs = [*curve.token_seconds(1, 100, 100), curve.overlap_seconds()[1]]
            assert all(0 <= cost < math.inf for cost in costs)
