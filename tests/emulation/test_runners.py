"""The emulated device under the real engine: drafts change its pace, and never its text."""

import numpy as np
import pytest
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.runners import PacedRunner
from spectre_ray.engine.request import Sampling
from spectre_ray.speculation.settings import Verification
from tests.support.memory_fleet import make_request, paired, plain, scripted_engine

SAMPLINGS = [Sampling(), Sampling(1.0, seed=1), Sampling(0.5, seed=2)]
REQUESTS = [make_request(n, 40, 10 + 40 * n, sampling=each) for n, each in enumerate(SAMPLINGS)]


def text(request):
    return plain(scripted_engine(), request).text


@pytest.fixture(scope="module")
def texts():
    return list(map(text, REQUESTS))


@pytest.mark.parametrize("acceptance", [0, 0.8, 1])
@pytest.mark.parametrize("verification", list(Verification))
@pytest.mark.parametrize("policy", [each for each in Policy if each is not Policy.OFF])
def test_a_seeded_text_is_the_same_with_any_drafter_or_none(
    texts, policy, verification, acceptance
):
    engines = scripted_engine(), scripted_engine(acceptance)
    fleet, target, _ = paired(*engines, policy=policy, verification=verification, is_async=True)
    target.submit(*REQUESTS)
    fleet.run()

    assert [fleet.answer(request.id).text for request in REQUESTS] == texts
    tally = target.status.borrowed[0].tally
    assert target.status.totals.draft_steps
    assert (tally.accepted > 0, 0 < tally.accepted == tally.drafted) == (
        acceptance > 0,
        acceptance == 1,
    )


def test_the_text_follows_the_prompt_and_unless_it_is_greedy_the_seed_and_the_choice():
    def said(number=0, **sampling):
        return text(make_request(number, 8, sampling=Sampling(**sampling)))

    sampled = [said(temperature=1.0, seed=s, choice=c) for s, c in [(0, 0), (1, 0), (0, 1)]]
    assert len({said(), said(number=1), *sampled}) == 5
    assert said(seed=1) == said()


def test_a_resumed_answer_goes_on_with_the_same_text():
    whole = plain(scripted_engine(), REQUESTS[1]).tokens
    assert plain(scripted_engine(), replace(REQUESTS[1], resume=whole[:9])).tokens == whole[9:]


def test_a_drafter_that_is_given_only_the_ends_of_a_prompt_still_guesses_the_answer():
    fleet, target, _ = paired(scripted_engine(), scripted_engine(1, max_model_len=128))
    target.submit(make_request(0, 30, prompt_tokens=200))
    fleet.run()
    assert fleet.answer("r0").usage.accepted == fleet.answer("r0").usage.drafted > 0


@pytest.mark.parametrize("acceptance", [0.5, 0.8])
def test_the_target_accepts_drafts_at_the_drafters_rate(acceptance):
    engines = scripted_engine(acceptance=0.1), scripted_engine(acceptance)
    fleet, target, _ = paired(*engines, policy=Policy.ORDINARY, gamma=2, is_async=True)
    target.submit(*(make_request(n, 150) for n in range(24)))
    fleet.run()

    tally = target.status.borrowed[0].tally
    assert tally.accepted / tally.drafted == pytest.approx(acceptance, abs=0.05)


@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.PARALLEL, Policy.AUTO])
def test_a_drafters_own_users_ride_in_its_chained_steps_and_get_their_plain_text(policy):
    fleet, target, drafter = paired(
        scripted_engine(), scripted_engine(), policy=policy, is_async=True
    )
    words = plain(scripted_engine(), make_request(3)).tokens
    own = [
        make_request(1, 45, 25, logprobs=1, token_sources=True),
        make_request(2, 22, sampling=Sampling(1.0, seed=4)),
        make_request(3, stop=(f" w{words[17]}",)),
    ]
    target.submit(lent := make_request(0, 150))
    fleet.run_to("r0", 10)
    drafter.submit(*own)
    fleet.run()

    assert [fleet.answer(each.id) for each in own] == [plain(scripted_engine(), r) for r in own]
    assert fleet.answer("r0").text == text(lent)
    chained = [plan for plan in drafter.plans if any(row.lease and row.steps > 1 for row in plan)]
    riders = {row.request for plan in chained for row in plan if row.request and row.steps > 1}
    assert riders == {"r1", "r2", "r3"}


def test_a_paced_pass_hides_the_hosts_work_and_sleeps_only_for_the_rest():
    engine, now = scripted_engine(), np.zeros(1)
    runner = PacedRunner(engine.runner, lambda plan: 0.02, now.item, now.__iadd__)
    engine.add(make_request())
    engine.admit()

    for host_s, whole_s in [(0, 0.02), (0.015, 0.02), (0.05, 0.05)]:
        now[0] = 1
        finish = runner.launch(engine.slots, engine.scheduler.plan(96))
        assert now[0] == 1
        now += host_s
        assert finish().counts.tolist() == [1]
        assert now[0] == pytest.approx(1 + whole_s)
