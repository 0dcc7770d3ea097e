"""What a target reports of its speculation, against what simulated time says is true."""

import re

import pytest

from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.worker.commands import Cancel
from tests.speculation.machines import Machine, Pair, make_requests
from tests.support.memory_fleet import MemoryFleet, make_request, paired, plain, scripted_engine


@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID, Policy.AUTO])
def test_the_tally_and_the_speed_up_are_what_happened(policy):
    fleet, target, drafter = paired(scripted_engine(), scripted_engine(), policy=policy)
    target.submit(make_request(max_tokens=200))
    fleet.run()

    status, usage, times = target.status, fleet.answer("r0").usage, fleet.output_times["r0"]
    tally = status.borrowed[0].tally
    assert (tally.drafted, tally.accepted) == (usage.drafted, usage.accepted) != (0, 0)
    left = [200 - output.usage.completion_tokens for output in fleet.outputs["r0"]]
    assert sum(tally.rounds.values()) == sum(count > 1 for count in left)  # had room for a draft
    if policy in (Policy.ORDINARY, Policy.PARALLEL):
        assert max(tally.rounds, key=tally.rounds.get) is Mode(policy)
    assert status.speed_up == pytest.approx(199 * target.step_s / (times[-1] - times[0]), rel=0.2)
    assert 0 < status.r_star <= 1
    assert (drafter.status.own_s, drafter.status.lent_s > 0) == (0, True)


def test_a_breaker_trip_is_counted_and_logged(caplog):
    fleet, target, drafter = paired(scripted_engine(), scripted_engine())
    target.submit(make_request(max_tokens=90))
    fleet.run_to("r0", 20)
    drafter.frozen = True
    fleet.run()
    assert target.status.borrowed[0].tally.breaker_trips == 1
    assert "Breaker open: drafter is left alone for 100 rounds, as the drafter" in caplog.text


@pytest.mark.parametrize(
    ("frozen_after", "how"),
    [(20, r"no draft within \d+ ms"), (0, "silent for 5 s: is its channel")],
)
def test_an_open_breaker_says_why_and_ends_on_a_quiet_fleet(frozen_after, how):
    fleet, target, drafter = paired(scripted_engine(), scripted_engine())
    target.submit(make_request(max_tokens=200))
    if frozen_after:
        fleet.run_to("r0", frozen_after)
    drafter.frozen = True
    fleet.run(lambda: target.status.borrowed[0].breaker is BreakerState.OPEN)
    target.worker.obey(Cancel("r0"))

    fleet.idle(9)
    (lease,) = target.status.borrowed
    assert re.match(rf"the drafter missed 3 deadlines in a row \({how}", lease.breaker_cause)
    assert lease.off_reason == f"its breaker is open: {lease.breaker_cause}"
    fleet.idle(2)
    (lease,) = target.status.borrowed
    assert (lease.breaker, lease.off_reason) == (BreakerState.PROBING, "its breaker was open")


def test_a_new_drafter_starts_without_its_predecessors_figures():
    fleet, target, _ = paired(scripted_engine(), scripted_engine())
    target.submit(make_request())
    fleet.run()
    fleet.idle(30)
    assert target.status.idle_s == pytest.approx(30, abs=0.5)
    assert target.status.borrowed[0].idle_s == pytest.approx(30, abs=0.5)

    fleet.pair((target, fleet.add("other", scripted_engine())))
    new = target.status
    assert {new.speed_up, new.rollback_ratio, new.r_star, new.draft_length} == {None}
    assert new.borrowed[0].idle_s is None


@pytest.mark.parametrize(("requests", "is_bound"), [(1, False), (24, True)])
def test_a_target_knows_whether_it_is_compute_bound(requests, is_bound):
    fleet = MemoryFleet()
    target = fleet.add("target", scripted_engine(), token_s=0.017, policy=Policy.AUTO)
    target.free_tokens = 6
    target.submit(*(make_request(number) for number in range(requests)))
    fleet.run_to("r0", 40)
    assert target.status.is_compute_bound is is_bound


@pytest.mark.usefixtures("eager_auto")
def test_each_token_says_who_proposed_it():
    request = make_request(max_tokens=200, token_sources=True)
    engines = scripted_engine(words=2), scripted_engine(words=2)  # so that there is much to copy
    fleet, target, _ = paired(*engines, policy=Policy.AUTO)
    target.submit(request)
    fleet.run()

    answer = fleet.answer("r0")
    sources = [piece.source for piece in answer.pieces]
    assert "".join(piece.text for piece in answer.pieces) == answer.text
    assert sources.count("drafter") == answer.usage.accepted > 0
    assert sources.count("copy") == answer.usage.copied_accepted > 0
    assert len(sources) == 200
    assert {piece.source for piece in plain(scripted_engine(), request).pieces} == {"target"}


@pytest.mark.parametrize(
    ("requests", "acceptance", "token_s", "cause"),
    [
        (8, 0.7, 0.012, "the batch is compute-bound"),
        (24, 0.7, 0.017, "the batch is compute-bound"),
        (1, 0.0, 0.012, "the drafter is wrong too often"),
    ],
)
def test_drafting_that_is_off_names_its_true_cause(requests, acceptance, token_s, cause):
    pair = Pair(Machine(token_s=token_s, draft_step_s=0.02, shares_cores=True), acceptance)
    pair.target.submit(*make_requests(requests, 200))
    pair.fleet.run(lambda: len(pair.target.plans) >= 60)
    pair.target.submit(*make_requests(1, 200, first=requests))  # which the drafter has not read
    pair.target.worker.obey(Cancel("r0"))

    reasons = set()
    for passes in range(70, 100):
        pair.fleet.run(lambda passes=passes: len(pair.target.plans) >= passes)
        reasons.add(pair.target.status.borrowed[0].off_reason)

    assert {reason[: len(cause)] for reason in reasons - {None}} == {cause}
