"""`Configure` changes a running worker's settings, and no answer."""

import pytest
from msgspec import msgpack

from spectre_ray.channel.messages import Close, Lost, Open
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Policy
from spectre_ray.speculation.settings import Borrowing, Compression, Lending, Verification
from spectre_ray.worker.commands import Command, Configure
from tests.speculation.machines import make_requests
from tests.support.memory_fleet import make_request, paired, plain, scripted_engine

REQUESTS = make_requests(2, 150)


def under_way(policy=Policy.ORDINARY, **options):
    fleet, target, drafter = paired(scripted_engine(), scripted_engine(), policy=policy, **options)
    target.submit(*REQUESTS)
    fleet.run_to("r0", 30)
    return fleet, target, drafter


def configure(node, lending=None, **borrowing):
    frame = msgpack.encode(Configure(Borrowing(**borrowing), lending or Lending()))
    node.worker.obey(msgpack.decode(frame, type=Command))


def finish_with_the_plain_texts(fleet):
    fleet.run()
    for request in REQUESTS:
        assert fleet.answer(request.id).text == plain(scripted_engine(), request).text


def test_a_new_gamma_holds_from_the_next_round_and_the_policy_stays():
    fleet, target, _ = under_way()
    configure(target, gamma=9, policy=Policy.OFF)
    passes = len(target.plans)
    finish_with_the_plain_texts(fleet)
    assert [len(row.draft) for row in target.plans[passes]] == [8, 8]
    assert len(fleet.messages(Open)) == 2


@pytest.mark.parametrize(
    "terms", [{"verification": Verification.REJECTION}, {"compression": Compression.ON}]
)
def test_sessions_are_opened_anew_on_new_terms(terms):
    fleet, target, _ = under_way()
    configure(target, **terms)
    finish_with_the_plain_texts(fleet)
    assert [each.propose for each in fleet.messages(Open)[2:]] == 2 * ["verification" in terms]


def test_the_same_settings_change_nothing():
    fleet, target, drafter = under_way()
    configure(target)
    configure(drafter)
    assert not fleet.messages(Close)
    untouched = under_way()[0]
    fleet.run()
    untouched.run()
    assert fleet.output_times == untouched.output_times


def test_the_breaker_takes_its_new_limits():
    fleet, target, drafter = under_way()
    configure(target, breaker_misses=1, breaker_rounds=2)
    drafter.frozen, passes = True, target.passes
    fleet.run(lambda: target.passes == passes + 1)
    assert target.status.borrowed[0].breaker is BreakerState.OPEN
    fleet.run(lambda: target.passes == passes + 2)
    assert target.status.borrowed[0].breaker is BreakerState.PROBING


def test_idle_sessions_expire_by_the_new_limit():
    fleet, target, drafter = under_way()
    configure(drafter, Lending(session_idle_s=1))
    target.frozen = True
    fleet.idle(2)
    assert fleet.messages(Lost)


def test_a_chain_of_steps_takes_its_new_bound():
    fleet, _, drafter = under_way(is_async=True)
    assert max(row.steps for plan in drafter.plans for row in plan) == 4
    configure(drafter, Lending(max_step_s=0.025))
    drafter.plans.clear()
    finish_with_the_plain_texts(fleet)
    assert max(row.steps for plan in drafter.plans for row in plan) == 2


def test_the_valve_takes_its_new_count():
    def steps_before_own_prefill(fairness_steps):
        fleet, _, drafter = under_way(Policy.PARALLEL, gamma=9)
        fleet.run(lambda: drafter.worker.has_work)
        configure(drafter, Lending(fairness_steps=fairness_steps))
        drafter.plans.clear()
        drafter.submit(make_request(7))
        fleet.run_to("r7", 1)
        return len(drafter.plans) - 1

    assert steps_before_own_prefill(1) == 1 < steps_before_own_prefill(10)
