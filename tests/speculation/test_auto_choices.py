"""On a simulated clock, `auto` buys the drafting that pays and no other."""

import re
from dataclasses import replace

import pytest

from spectre_ray.channel.messages import Ask, Reply
from spectre_ray.controller.auto import Auto, Prices
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from tests.speculation.machines import Machine, Pair, unrepetitive
from tests.support.memory_fleet import make_engine, make_request

KINKED = Machine()
FLAT = Machine(token_s=0.0)
COMPUTE_BOUND = Machine(token_s=0.1, free_tokens=1)


def plain_s(machine, batch, tokens):
    """Of `unrepetitive` requests, whose prompts fit one pass."""
    prompts = sum(len(request.prompt) for request in unrepetitive(batch, tokens))
    return machine.seconds(prompts) + (tokens - 1) * machine.seconds(batch)


def drafting_share(plans):
    return sum(any(row.draft.drafted for row in plan) for plan in plans) / len(plans)


def over_the_best_fixed_policy(target, drafter, machine, batch):
    def rate(policy):
        pair = Pair(target, drafter, machine, policy)
        return pair.rate(unrepetitive(batch, 300), 150 + 40 * batch)

    return rate(Policy.AUTO) / max(map(rate, (Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID)))


def test_the_time_of_plain_decoding_is_that_of_the_off_policy(tiny):
    pair = Pair(tiny, tiny, KINKED, Policy.OFF)
    assert pair.time(*unrepetitive(9, 5)) == pytest.approx(plain_s(KINKED, 9, 5))


@pytest.mark.parametrize("batch", [1, 4])
def test_drafting_stops_for_a_drafter_that_is_always_wrong(tiny, batch):
    pair = Pair(tiny, tiny, KINKED)
    pair.is_misled = True
    assert pair.time(*unrepetitive(batch, 200)) < 1.05 * plain_s(KINKED, batch, 200)
    assert drafting_share(pair.target.plans[:10]) > 0
    assert drafting_share(pair.target.plans[100:]) < 0.25


@pytest.mark.parametrize("shares_cores", [False, True], ids=["own cores", "shared cores"])
@pytest.mark.parametrize("batch", [1, 4])
def test_drafting_stops_for_a_drafter_slower_than_the_target(tiny, batch, shares_cores):
    machine = replace(KINKED, draft_step_s=0.12, shares_cores=shares_cores)
    pair = Pair(tiny, tiny, machine)
    assert pair.time(*unrepetitive(batch, 200)) < 1.05 * plain_s(machine, batch, 200)
    assert drafting_share(pair.target.plans[100:]) < 0.05
    assert pair.target.status.mode is Mode.OFF
    assert re.search("a draft step costs more|would not pay", pair.target.status.off_reason)


@pytest.mark.parametrize("fault", ["wrong", "slow"])
def test_drafting_comes_back_when_the_drafter_recovers(tiny, fault):
    pair = Pair(tiny, tiny, replace(KINKED, draft_step_s=0.03 if fault == "wrong" else 0.12))
    pair.is_misled = fault == "wrong"
    pair.time(*unrepetitive(1, 150))
    assert drafting_share(pair.target.plans[-50:]) < 0.1

    pair.is_misled, pair.drafter.step_s = False, 0.03
    pair.time(*unrepetitive(1, 400, first=1))
    assert pair.time(*unrepetitive(1, 100, first=2)) < plain_s(KINKED, 1, 100) / 2


def test_one_lost_ask_is_not_taken_for_a_slow_drafter(tiny):
    pair = Pair(tiny, tiny, KINKED)
    pair.target.submit(*unrepetitive(1, 100))
    pair.fleet.run(lambda: pair.fleet.messages(Reply))  # the session is ready
    pair.fleet.faults.loss = 1
    pair.fleet.run(lambda: pair.target.status.borrowed[0].tally.missed_deadlines)
    pair.fleet.faults.loss = 0
    pair.fleet.run()

    assert pair.fleet.answer("r0").usage.accepted > 50


def test_a_compute_bound_batch_is_left_to_decode_plainly(tiny, fair):
    pair = Pair(tiny, fair, COMPUTE_BOUND)
    assert pair.time(*unrepetitive(8, 100)) < 1.05 * plain_s(COMPUTE_BOUND, 8, 100)
    full = [plan for plan in pair.target.plans if len(plan) == 8]
    assert drafting_share(full[len(full) // 2 :]) < 0.1


@pytest.mark.parametrize(
    ("machine", "drafter", "batch"),
    [
        pytest.param(KINKED, "fair", 1, id="kinked-1"),
        pytest.param(KINKED, "fair", 4, id="kinked-4"),
        pytest.param(KINKED, "fair", 8, id="kinked-8"),
        pytest.param(replace(KINKED, draft_step_s=0.02), "tiny", 1, id="slow twin-1"),
    ],
)
def test_auto_keeps_up_with_the_best_of_the_papers_policies(request, tiny, machine, drafter, batch):
    assert over_the_best_fixed_policy(tiny, request.getfixturevalue(drafter), machine, batch) > 0.95


def test_where_tokens_are_free_a_batch_loses_little_by_waiting_for_its_longest_draft(tiny, fair):
    assert over_the_best_fixed_policy(tiny, fair, FLAT, batch=8) > 0.92


def test_on_a_gpus_flat_pass_a_large_batch_drafts_without_having_seen_the_knee(tiny, fair):
    gpu = Machine(0.018, 1e-4, 180, 0.0015, shares_cores=True, guessed_free_tokens=GPU_FREE_TOKENS)

    rate = Pair(tiny, fair, gpu).rate(unrepetitive(16, 120), tokens=800)

    assert rate > 1.4 * 16 / gpu.pass_s


def test_a_useless_drafter_does_not_hide_a_good_one(tiny):
    pair = Pair(tiny, tiny, KINKED)
    pair.is_misled = True
    good = pair.fleet.add("good", make_engine(tiny, max_model_len=512), KINKED.draft_step_s)
    pair.fleet.pair((pair.target, pair.drafter), (pair.target, good))
    pair.drafter.token_s = 0.05  # so that a session with it is never worth opening again
    pair.time(*unrepetitive(1, 100))
    assert pair.time(*unrepetitive(1, 100, first=1)) < plain_s(KINKED, 1, 100) / 2


def test_a_prompt_that_only_the_target_has_cached_does_not_make_prefill_look_dear(tiny):
    pair = Pair(tiny, tiny, replace(KINKED, shares_cores=True))
    pair.time(make_request(0, 1, prompt_tokens=300, speculation=False))
    pair.time(make_request(0, 30, prompt_tokens=300))

    (borrower,) = pair.target.worker.target.remote.borrowers.values()
    assert 0 < borrower.prefill_token_s.value < 2 * KINKED.draft_step_s / 8


def test_a_drafter_that_slows_down_during_look_aheads_is_found_out(tiny):
    pair = Pair(tiny, tiny, replace(KINKED, draft_step_s=0.03))
    pair.time(*unrepetitive(1, 100))
    pair.drafter.step_s = 0.15
    pair.time(*unrepetitive(1, 100, first=1))
    assert pair.time(*unrepetitive(1, 100, first=2)) < 1.05 * plain_s(KINKED, 1, 100)


def test_a_probe_comes_even_if_its_price_rises_faster_than_the_savings():
    auto, prices = Auto(free_tokens=6), Prices(10, 0.1, 0.1, [0.0])
    for backlog in range(1, 50):
        auto.observe_unused_drafter(prices, round_s=0.1)
        if auto.pay_for_probe(prefill_s=0.02 + 0.003 * backlog):
            break
    assert backlog < 49
    assert not auto.pay_for_probe(prefill_s=0.001)  # it is in debt


@pytest.mark.parametrize("shares_cores", [False, True], ids=["own cores", "shared cores"])
def test_look_ahead_is_used_only_on_separate_cores(tiny, shares_cores):
    pair = Pair(tiny, tiny, replace(KINKED, draft_step_s=0.02, shares_cores=shares_cores))
    pair.time(*unrepetitive(1, 300))

    asks = pair.fleet.messages(Ask)
    ahead = [bool(ask.cutoff and ask.cutoff.guesses) for ask in asks[len(asks) // 2 :]]
    share = sum(ahead) / len(ahead)
    assert share < 0.1 if shares_cores else share > 0.5
    assert pair.fleet.answer("r0").usage.accepted > 200


def test_a_hard_request_gets_shorter_drafts_than_an_easy_one_beside_it(tiny, poor):
    pair = Pair(tiny, poor, KINKED)
    # So hot that the noise alone picks, and any drafter is right.
    [easy], [hard] = unrepetitive(1, 300, temperature=100), unrepetitive(1, 30, first=1)
    pair.time(easy, hard)

    both = [plan for plan in pair.target.plans if len(plan) == 2][10:]
    lengths = [sum(plan[index].draft.drafted for plan in both) for index in (0, 1)]
    assert lengths[0] > 2 * lengths[1]
