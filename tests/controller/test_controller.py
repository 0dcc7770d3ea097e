"""The threshold r*, and the decisions that follow from it."""

import pytest
from spectre_ray.controller.deadline import patience_s

from spectre_ray.controller.controller import Controller, Mode, Policy, rollback_threshold
from spectre_ray.controller.estimate import Estimate


def measured(policy, pass_s=0.1, draft_step_s=0.01, length=3.0):
    controller = Controller(policy, gamma=5)
    controller.pass_s.add(pass_s)
    controller.draft_step_s.add(draft_step_s)
    controller.accepted_length.add(length)
    return controller


def test_r_star_follows_the_formula():
    assert measured(Policy.HYBRID).r_star == pytest.approx(4 * 3 * 0.01 / (0.14 * 2))


@pytest.mark.parametrize(
    ("gamma", "pass_s", "step_s", "length"),
    [(2, 0.1, 0.01, 1.7), (5, 0.38, 0.03, 3.2), (16, 0.05, 0.001, 9.0)],
)
def test_waiting_and_going_on_are_equally_fast_at_r_star(gamma, pass_s, step_s, length):
    r = rollback_threshold(gamma, pass_s, step_s, length)
    ordinary = length / (pass_s + (gamma - 1) * step_s)
    assert (r + (1 - r) * length) / pass_s == pytest.approx(ordinary)


@pytest.mark.parametrize(("step_s", "length"), [(0.01, 1.0), (1.0, 3.0)])
def test_r_star_is_one_where_waiting_never_pays(step_s, length):
    assert rollback_threshold(5, 0.1, step_s, length) == 1


def test_hybrid_goes_on_up_to_r_star_and_waits_beyond_it():
    controller = measured(Policy.HYBRID)
    assert controller.decide(controller.r_star) is Mode.PARALLEL
    assert controller.decide(controller.r_star + 1e-6) is Mode.ORDINARY


def test_hybrid_waits_for_rolled_back_rows_until_it_has_estimates():
    controller = Controller(Policy.HYBRID, gamma=5)
    assert (controller.r_star, controller.decide(0.125)) == (None, Mode.ORDINARY)


@pytest.mark.parametrize("ratio", [0.0, 1.0])
def test_fixed_policies_ignore_the_rollback_ratio(ratio):
    assert measured(Policy.ORDINARY).decide(ratio) is Mode.ORDINARY
    assert measured(Policy.PARALLEL).decide(ratio) is Mode.PARALLEL


def test_drafting_is_critical_once_a_look_ahead_outlasts_a_pass():
    assert not measured(Policy.HYBRID, draft_step_s=0.019).drafting_is_critical
    assert measured(Policy.HYBRID, draft_step_s=0.021).drafting_is_critical


def test_an_estimate_starts_as_a_mean_and_then_forgets():
    estimate = Estimate(memory=4)
    for sample in (1, 2, 6):
        estimate.add(sample)
    assert estimate.value == pytest.approx(3)
    for _ in range(40):
        estimate.add(10)
    assert estimate.value == pytest.approx(10, abs=0.001)


def test_patience_follows_measured_latency_up_to_little_more_than_a_pass():
    quick, slow, stuck, unknown = (patience_s(4, s, 1.0) for s in (0.001, 0.02, 60, None))
    assert 4 * 0.001 < quick < slow < stuck == unknown <= 1.25
