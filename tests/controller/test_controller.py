"""From a batch's state to a round's plan: the threshold r*, and the paper's three policies."""

import numpy as np
import pytest

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Mode, Policy, rollback_threshold
from spectre_ray.controller.rounds import BatchState, Prefills
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.engine import Limits

ROWS = 500


def unmeasured(policy):
    controller = Controller(policy, 5, Limits(256, 128, max_running_requests=ROWS))
    controller.set_leases([Lease("lease", "target", "drafter", "ipc", "", "", 256)])
    return controller


def measured(policy, pass_s=0.1, draft_step_s=0.01, length=3.0):
    controller = unmeasured(policy)
    controller.estimates.pass_s.add(pass_s)
    controller.estimates.draft_step_s.add(draft_step_s)
    controller.estimates.accepted_length.add(length)
    return controller


def batch(rolled_back, ready=ROWS):
    return BatchState(np.arange(ROWS), 20 * ROWS, ROWS, 4 * ROWS, {"lease": ready}, rolled_back)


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
    controller = measured(Policy.HYBRID)  # r* is 3/7
    assert controller.plan(batch(214, ready=500)).mode is Mode.PARALLEL
    assert controller.plan(batch(215, ready=500)).mode is Mode.ORDINARY


def test_hybrid_waits_for_rolled_back_rows_until_it_has_estimates():
    controller = unmeasured(Policy.HYBRID)
    assert (controller.r_star, controller.plan(batch(1)).mode) == (None, Mode.ORDINARY)


@pytest.mark.parametrize(
    ("policy", "rolled_back", "mode", "wait", "ahead"),
    [
        (Policy.ORDINARY, 0, Mode.ORDINARY, 4, 0),
        (Policy.ORDINARY, ROWS, Mode.ORDINARY, 4, 0),
        (Policy.PARALLEL, 0, Mode.PARALLEL, 0, 5),
        (Policy.PARALLEL, ROWS, Mode.PARALLEL, 0, 5),
        (Policy.HYBRID, 0, Mode.PARALLEL, 0, 5),
        (Policy.HYBRID, ROWS, Mode.ORDINARY, 4, 5),
    ],
)
def test_the_papers_policies_ask_for_gamma_and_verify_it_all(
    policy, rolled_back, mode, wait, ahead
):
    plan = measured(policy).plan(batch(rolled_back))
    drafting = plan.drafting["lease"]
    assert (plan.mode, drafting.wait, drafting.ahead) == (mode, wait, ahead)
    assert (drafting.cutoff, plan.prices, plan.copies) == (None, None, False)


@pytest.mark.parametrize(("policy", "ready"), [(Policy.OFF, ROWS), (Policy.HYBRID, 0)])
def test_nothing_is_asked_with_the_policy_off_or_no_row_ready(policy, ready):
    assert not measured(policy).plan(batch(0, ready)).drafting


@pytest.mark.parametrize(("draft_step_s", "compresses"), [(0.019, False), (0.021, True)])
def test_a_context_is_compressed_once_a_look_ahead_outlasts_a_pass(draft_step_s, compresses):
    prefills = Prefills(*np.array([[100], [2000], [512]]), None, False, False)
    controller = measured(Policy.HYBRID, draft_step_s=draft_step_s)
    chosen, compress = controller.prefill("lease", batch(0), prefills)
    assert (chosen.tolist(), compress.tolist()) == ([True], [compresses])


def test_an_estimate_starts_as_a_mean_and_then_forgets():
    estimate = RunningMean(memory=4)
    for sample in (1, 2, 6):
        estimate.add(sample)
    assert estimate.value == pytest.approx(3)
    for _ in range(40):
        estimate.add(10)
    assert estimate.value == pytest.approx(10, abs=0.001)


def test_a_mean_of_many_samples_weighs_as_much_as_they_would():
    estimate = RunningMean(memory=16)
    estimate.add(1.0)
    estimate.add(5.0, count=3)
    assert estimate.value == pytest.approx(4)
    estimate.add(9.0, count=100)
    assert estimate.value == pytest.approx(9)
