"""On a simulated clock, `auto` buys the drafting that pays and no other."""

from dataclasses import replace

import pytest

from spectre_ray.channel.messages import Ask, Reply
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from tests.speculation.machines import Machine, Pair, make_requests, synthetic_rate
from tests.support.memory_fleet import make_request, scripted_engine

FIXED = Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID
KINKED = Machine()
FLAT = Machine(token_s=0.0)
COMPUTE_BOUND = Machine(token_s=0.1, free_tokens=1)


def plain_s(machine, batch, tokens):
    """Of requests whose prompts fit one pass."""
    prompts = sum(len(request.prompt) for request in make_requests(batch, tokens))
    return machine.seconds(prompts) + (tokens - 1) * machine.seconds(batch)


def drafting_share(plans):
    return sum(any(row.drafted for row in plan) for plan in plans) / len(plans)


def over_the_best_fixed_policy(machine, acceptance, batch):
    def rate(policy):
        pair = Pair(machine, acceptance, policy)
        return pair.rate(make_requests(batch, 300), 150 + 40 * batch)

    return rate(Policy.AUTO) / max(map(rate, FIXED))


def test_the_time_of_plain_decoding_is_that_of_the_off_policy():
    pair = Pair(KINKED, policy=Policy.OFF)
    assert pair.time(*make_requests(9, 5)) == pytest.approx(plain_s(KINKED, 9, 5))


@pytest.mark.parametrize("batch", [1, 4])
def test_drafting_stops_for_a_drafter_that_is_always_wrong(batch):
    pair = Pair(KINKED, acceptance=0.0)
    assert pair.time(*make_requests(batch, 200)) < 1.05 * plain_s(KINKED, batch, 200)
    assert drafting_share(pair.target.plans[:10]) > 0
    assert drafting_share(pair.target.plans[100:]) < 0.25


@pytest.mark.parametrize("shares_cores", [False, True], ids=["own cores", "shared cores"])
@pytest.mark.parametrize("batch", [1, 4])
def test_drafting_stops_for_a_drafter_slower_than_the_target(batch, shares_cores):
    machine = replace(KINKED, draft_step_s=0.12, shares_cores=shares_cores)
    pair = Pair(machine)
    assert pair.time(*make_requests(batch, 200)) < 1.05 * plain_s(machine, batch, 200)
    assert drafting_share(pair.target.plans[100:]) < 0.05
    assert pair.target.status.mode is Mode.OFF
    assert "too slow" in pair.target.status.borrowed[0].off_reason


@pytest.mark.parametrize("fault", ["wrong", "slow"])
def test_drafting_comes_back_when_the_drafter_recovers(fault):
    pair = Pair(replace(KINKED, draft_step_s=0.03 if fault == "wrong" else 0.12))
    pair.set_acceptance(0.0 if fault == "wrong" else 1.0)
    pair.time(*make_requests(1, 150))
    assert drafting_share(pair.target.plans[-50:]) < 0.1

    pair.set_acceptance(1.0)
    pair.drafter.step_s = 0.03
    pair.time(*make_requests(1, 400, first=1))
    assert pair.time(*make_requests(1, 100, first=2)) < plain_s(KINKED, 1, 100) / 2


def test_one_lost_ask_is_not_taken_for_a_slow_drafter():
    pair = Pair(KINKED)
    pair.target.submit(*make_requests(1, 100))
    pair.fleet.run(lambda: pair.fleet.messages(Reply))  # the session is ready
    pair.fleet.faults.loss = 1
    pair.fleet.run(lambda: pair.target.status.borrowed[0].tally.missed_deadlines)
    pair.fleet.faults.loss = 0
    pair.fleet.run()

    assert pair.fleet.answer("r0").usage.accepted > 50


def test_a_compute_bound_batch_is_left_to_decode_plainly():
    pair = Pair(COMPUTE_BOUND, 0.8)
    assert pair.time(*make_requests(8, 100)) < 1.05 * plain_s(COMPUTE_BOUND, 8, 100)
    full = [plan for plan in pair.target.plans if len(plan) == 8]
    assert drafting_share(full[len(full) // 2 :]) < 0.1


@pytest.mark.parametrize(
    ("machine", "acceptance", "batch"),
    [
        pytest.param(KINKED, 0.8, 1, id="kinked-1"),
        pytest.param(KINKED, 0.8, 4, id="kinked-4"),
        pytest.param(KINKED, 0.8, 8, id="kinked-8"),
        pytest.param(replace(KINKED, draft_step_s=0.02), 1.0, 1, id="slow twin-1"),
    ],
)
def test_auto_keeps_up_with_the_best_of_the_papers_policies(machine, acceptance, batch):
    assert over_the_best_fixed_policy(machine, acceptance, batch) > 0.95


def test_where_tokens_are_free_a_batch_loses_little_by_waiting_for_its_longest_draft():
    assert over_the_best_fixed_policy(FLAT, 0.8, batch=8) > 0.92


def test_on_a_gpus_flat_pass_a_large_batch_drafts_without_having_seen_the_knee():
    gpu = Machine(0.018, 1e-4, 180, 0.0015, shares_cores=True, guessed_free_tokens=GPU_FREE_TOKENS)

    rate = Pair(gpu, 0.8).rate(make_requests(16, 120), tokens=800)

    assert rate > 1.4 * 16 / gpu.pass_s


def test_a_useless_drafter_does_not_hide_a_good_one():
    pair = Pair(KINKED, acceptance=0.0)
    good = pair.fleet.add("good", scripted_engine(1.0, max_model_len=512), KINKED.draft_step_s)
    pair.fleet.pair((pair.target, pair.drafter), (pair.target, good))
    pair.drafter.token_s = 0.05  # so that a session with it is never worth opening again
    pair.time(*make_requests(1, 100))
    assert pair.time(*make_requests(1, 100, first=1)) < plain_s(KINKED, 1, 100) / 2


def test_a_prompt_that_only_the_target_has_cached_does_not_make_prefill_look_dear():
    pair = Pair(replace(KINKED, shares_cores=True))
    pair.time(make_request(0, 1, prompt_tokens=300, speculation=False))
    pair.time(make_request(0, 30, prompt_tokens=300))

    (drafter,) = pair.target.worker.target.drafters.values()
    assert 0 < drafter._prefill_token_s.value < 2 * KINKED.draft_step_s / 8


def test_a_drafter_that_slows_down_during_look_aheads_is_found_out():
    pair = Pair(replace(KINKED, draft_step_s=0.03))
    pair.time(*make_requests(1, 100))
    pair.drafter.step_s = 0.15
    pair.time(*make_requests(1, 100, first=1))
    assert pair.time(*make_requests(1, 100, first=2)) < 1.05 * plain_s(KINKED, 1, 100)


def test_a_probe_comes_even_if_its_price_rises_faster_than_the_savings():
    """On shared cores a probe costs the prefill of all that the drafter has not read."""
    pair = Pair(replace(KINKED, shares_cores=True), acceptance=0.0)
    pair.drafter.token_s = 0.003  # for each token that it falls behind; a round saves 0.001
    pair.target.submit(*make_requests(1, 500))
    pair.fleet.run_to("r0", 200)
    replies = len(pair.fleet.messages(Reply))
    pair.fleet.run()

    assert len(pair.fleet.messages(Reply)) > replies
    assert pair.target.now < 1.05 * plain_s(KINKED, 1, 500)


@pytest.mark.parametrize("shares_cores", [False, True], ids=["own cores", "shared cores"])
def test_look_ahead_is_used_only_on_separate_cores(shares_cores):
    pair = Pair(replace(KINKED, draft_step_s=0.02, shares_cores=shares_cores))
    pair.time(*make_requests(1, 300))

    rounds = pair.target.status.borrowed[0].tally.rounds
    ahead = [each for each in pair.fleet.messages(Ask) if each.assumed.any()]
    share = len(ahead) / (rounds[Mode.ORDINARY] + rounds[Mode.PARALLEL])
    assert share < 0.1 if shares_cores else share > 0.5
    assert pair.fleet.answer("r0").usage.accepted > 200


def test_a_hard_request_gets_shorter_drafts_than_an_easy_one_beside_it():
    pair = Pair(KINKED)
    pair.set_acceptance(1.0, wrong_for_seed=1)
    pair.time(*make_requests(1, 300), *make_requests(1, 30, first=1))

    both = [plan for plan in pair.target.plans if len(plan) == 2][10:]
    lengths = [sum(plan[index].drafted for plan in both) for index in (0, 1)]
    assert lengths[0] > 2 * lengths[1]


@pytest.mark.parametrize(("rows", "tokens"), [(1, 600), (16, 300), (128, 250)])
def test_on_the_synthetic_pair_auto_keeps_up_with_the_best_fixed_policy(rows, tokens):
    rates = {policy: synthetic_rate(policy, rows, tokens) for policy in (Policy.AUTO, *FIXED)}
    assert rates[Policy.AUTO] >= 0.97 * max(rates[policy] for policy in FIXED), rates


HOPELESS = {
    "compute-bound": {"pass_ms": {1: 20, 16: 20.5, 2048: 2048}},
    "always wrong": {"acceptance": 0.0},
    "KV pool full": {"kv_tokens": 4096, "to_the_end": True},
}


@pytest.mark.parametrize(
    ("case", "rows", "tokens"),
    [
        ("compute-bound", 64, 500),
        ("always wrong", 1, 500),
        ("always wrong", 128, 200),
        ("KV pool full", 64, 100),
    ],
)
def test_where_drafts_can_do_little_auto_keeps_up_with_plain_decoding(case, rows, tokens):
    auto, off = (
        synthetic_rate(each, rows, tokens, **HOPELESS[case]) for each in (Policy.AUTO, Policy.OFF)
    )
    assert auto >= 0.97 * off


def test_a_pass_size_that_once_seemed_dear_is_tried_again():
    misled = synthetic_rate(Policy.AUTO, 128, 900, first_ms={1: 20, 256: 21.6, 2048: 220})
    assert misled > 0.88 * synthetic_rate(Policy.AUTO, 128, 300)
