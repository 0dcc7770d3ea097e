"""A drafter's int8 copy makes drafts under `auto`, and touches nothing else."""

import pytest
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.speculation.settings import Lending
from tests.support.memory_fleet import make_engine, make_request, paired


def lent(tiny, policy=Policy.AUTO):
    return paired(make_engine(tiny), make_engine(tiny, int8_copy=True), policy=policy)


@pytest.mark.parametrize("policy", [Policy.AUTO, Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID])
def test_only_auto_drafts_with_the_int8_copy(tiny, policy):
    fleet, target, _ = lent(tiny, policy)
    target.submit(*(make_request(n, sampling=Sampling(frequency_penalty=1.0)) for n in range(4)))
    fleet.run()

    usages = [fleet.answer(f"r{n}").usage for n in range(4)]
    share = sum(usage.accepted for usage in usages) / sum(usage.drafted for usage in usages)
    assert 0.5 < share < 1 if policy is Policy.AUTO else share == 1  # as an exact twin never errs


def test_own_users_get_the_text_and_logprobs_of_an_unlent_replica(tiny, expected):
    fleet, target, drafter = lent(tiny)
    own = [make_request(n, 30, sampling=Sampling(n, seed=n), logprobs=2) for n in range(2)]
    target.submit(make_request(2, 150))
    fleet.run_to("r2", 10)
    drafter.submit(*own)
    fleet.run()

    assert [fleet.answer(request.id) for request in own] == [expected(request) for request in own]
    kinds = {(plan[0].int8, *sorted({bool(row.lease) for row in plan})) for plan in drafter.plans}
    assert (True, True) in kinds  # sessions alone run on the int8 copy
    assert (False, False, True) in kinds  # and ride in an exact pass beside own users
    assert not any(row.int8 and row.request for plan in drafter.plans for row in plan)


@pytest.mark.parametrize(
    ("max_step_s", "has_copy", "sits_out"),
    [(0.1, True, True), (0.02, True, False), (0.1, False, False)],
)
def test_own_users_sit_out_draft_steps_on_the_copy_while_they_have_time(
    tiny, max_step_s, has_copy, sits_out
):
    engines = make_engine(tiny), make_engine(tiny, int8_copy=has_copy)
    fleet, target, drafter = paired(
        *engines, policy=Policy.AUTO, lending=Lending(max_step_s=max_step_s)
    )
    target.submit(make_request(0, 200))
    drafter.submit(make_request(1, 200))
    fleet.run_to("r1", 200)

    steps = [plan for plan in drafter.plans if any(row.lease and row.picks for row in plan)]
    alone = sum(not any(row.request for row in plan) for plan in steps)
    assert len(steps) > 20
    assert alone > 0.7 * len(steps) if sits_out else alone == 0
    assert fleet.longest_gap_s("r1") <= max_step_s + 1e-9


@pytest.mark.parametrize(
    ("user", "policy", "reused"),
    [("target", Policy.AUTO, 64), ("target", Policy.HYBRID, 0), ("drafter", Policy.AUTO, 0)],
    ids=["another int8 session", "an exact session", "an own user"],
)
def test_an_int8_sessions_kv_serves_only_int8_sessions(tiny, expected, user, policy, reused):
    fleet, target, drafter = lent(tiny)
    request = make_request(prompt_tokens=70, max_tokens=10, logprobs=1)
    target.submit(request)
    fleet.idle(2)
    drafter.plans.clear()
    target.worker.target.controller.policy = policy
    fleet.nodes[user].submit(replace(request, id="again"))
    fleet.run()

    assert drafter.plans[0][0].start == reused
    assert fleet.answer("again").scores == expected(request).scores
