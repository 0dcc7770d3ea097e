"""A cost curve is learnt from noisy timings, and stays sane whatever they are."""

import math
import random

import pytest

from spectre_ray.controller.cost import STEP_NOISE, CostCurve
from spectre_ray.engine.plan import Shape

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def kinked(tokens):
    return 0.1 + 0.02 * max(0, tokens - 4)


def taught(cost=kinked, count=600, curve=None, outliers=0.0):
    curve, chance = curve or CostCurve(noise=0.08, free_tokens=6), random.Random(0)
    for _ in range(count):
        tokens, stall = chance.randint(1, 16), 10 if chance.random() < outliers else 1
        curve.observe(Shape(tokens), cost(tokens) * chance.gauss(1, 0.05) * stall)
    return curve


def shape(curve):
    return [curve.seconds(Shape(tokens)) for tokens in (1, 4, 8, 16)]


@pytest.mark.parametrize("outliers", [0, 0.03])
def test_a_kinked_curve_is_learnt_through_noise_and_stalls(outliers):
    curve = taught(outliers=outliers)
    costs = curve.token_seconds(after=1, count=15, context=0)

    assert shape(curve) == pytest.approx([kinked(n) for n in (1, 4, 8, 16)], rel=0.12)
    assert costs[0] < 0.005
    assert costs[8:] == pytest.approx([0.02] * 7, rel=0.15)


def test_a_plain_pass_and_a_prefill_tell_the_sizes_between():
    curve = CostCurve(noise=0.08, free_tokens=6)
    for tokens in [96, 1, 1, 1] * 10:
        curve.observe(Shape(tokens), kinked(tokens))
    assert curve.seconds(Shape(16)) == pytest.approx(kinked(16), rel=0.1)


def test_a_long_context_raises_the_cost_of_a_pass():
    curve = CostCurve(noise=0.08, free_tokens=6)
    for context in [100, 2000] * 40:
        curve.observe(Shape(1, context, context), 0.1 + 2e-5 * context)
    extra_s = curve.seconds(Shape(1, 2000, 2000)) - curve.seconds(Shape(1, 100, 100))
    assert extra_s == pytest.approx(0.038, rel=0.2)


@pytest.mark.parametrize("factor", [0.7, 2])
def test_the_whole_curve_follows_the_machines_speed_from_passes_of_one_size(factor):
    curve = taught()
    before = shape(curve)
    for _ in range(40):
        curve.observe(Shape(8), factor * kinked(8))
    assert shape(curve) == pytest.approx([factor * seconds for seconds in before], rel=0.2)


def test_a_curve_that_is_flat_does_not_lose_what_context_costs():
    curve, alone, joined = CostCurve(STEP_NOISE, 192, 5e-5), Shape(1, 6000), Shape(16, 1700)
    for shape in 40 * [*10 * [alone], joined]:
        curve.observe(shape, 0.004 + 5e-7 * shape.context)
    assert curve.seconds(joined) == pytest.approx(0.00485, rel=0.03)


def test_after_doubt_one_timing_sets_the_level():
    curve = taught()
    curve.doubt()
    curve.observe(Shape(8), kinked(8) / 3)
    assert curve.seconds(Shape(8)) == pytest.approx(kinked(8) / 3, rel=0.1)


def test_a_flat_curve_is_learnt_when_the_first_pass_was_a_long_prefill():
    curve, chance = CostCurve(noise=0.08, free_tokens=6), random.Random(0)
    curve.observe(Shape(80), 0.1)
    for _ in range(50):
        curve.observe(Shape(chance.randint(12, 24)), 0.1)
    assert curve.seconds(Shape(8)) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize("drag", [0, 0.9])
def test_what_a_drafter_beside_it_costs_a_pass_is_learnt(drag):
    curve = taught(count=50)
    for overlap_s in [0, 0.05] * 50:
        curve.observe(Shape(4), kinked(4) + drag * overlap_s, overlap_s=overlap_s)
    assert curve.drag() == pytest.approx(drag, abs=0.1)


TIMINGS = {
    "steady": lambda chance: (Shape(1, 500, 500), 0.1),
    "zero": lambda chance: (Shape(chance.randint(1, 8)), 0.0),
    "wild": lambda chance: (
        Shape(n := chance.randint(1, 2000), c := chance.randint(n, 10**5), n * c),
        chance.choice([0.0, 10 ** chance.uniform(-6, 2)]),
        1,
        chance.random(),
    ),
}


@pytest.mark.parametrize("timings", TIMINGS)
def test_no_run_of_timings_makes_a_cost_negative_or_nan(timings):
    curve, chance = CostCurve(noise=0.08, free_tokens=6), random.Random(0)
    for index in range(3000):
        curve.observe(*TIMINGS[timings](chance))
        if index % 30 == 0:
            assert 0 < curve.seconds(Shape(3, 100, 300)) < math.inf
            costs = [*curve.token_seconds(1, 100, 100), curve.drag()]
            assert all(0 <= cost < math.inf for cost in costs)
