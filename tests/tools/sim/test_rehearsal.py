from dataclasses import replace
from statistics import mean

import pytest
from msgspec import structs

from spectre_ray.config.schema import ModelConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import CostError, Host, typed
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.tools.sim.rehearsal import PairSpec, Rehearsal, ReplicaSpec, rehearse
from spectre_ray.tools.sim.scripts import ScriptedRequest, synthetic

TARGET, DRAFTER = (typed({1: ms, 512: ms}, on_gpu=False) for ms in (100, 10))
RIG = PairSpec(ReplicaSpec(TARGET), ReplicaSpec(DRAFTER), host=Host(0, 0, 0, 0))


def run(policy, acceptance, rig=RIG, requests=1, tokens=101, **options) -> Rehearsal:
    transcripts = [synthetic(20, tokens, acceptance, seed) for seed in range(requests)]
    return rehearse(transcripts, rig, Borrowing(policy), **options)


def test_plain_decoding_takes_a_pass_and_the_hosts_time_for_each_token():
    rig = replace(RIG, host=Host(round_s=0.02, row_s=0.005))
    summary = run(Policy.OFF, 1, rig, requests=4, concurrency=2).summary
    assert summary.ttft_s.p50 == pytest.approx(0.13)
    assert summary.decode_tokens_per_s == pytest.approx(1 / 0.13)
    assert summary.end_to_end_tokens_per_s == pytest.approx(2 / 0.13)


@pytest.mark.parametrize("latency_s", [0, 0.03])
def test_ordinary_meets_its_equation(latency_s):
    result = run(Policy.ORDINARY, 1, replace(RIG, host=Host(0, 0, 0, latency_s)))
    round_s = 0.1 + 4 * 0.01 + 2 * latency_s
    assert result.summary.accepted_length == 5
    assert result.summary.decode_tokens_per_s == pytest.approx(5 / round_s, rel=0.01)
    assert result.drafter_busy_share == pytest.approx(0.04 / round_s, rel=0.05)


@pytest.mark.parametrize(("shares_cores", "round_s"), [(False, 0.1), (True, 0.15)])
def test_a_look_ahead_is_free_only_on_a_device_of_its_own(shares_cores, round_s):
    result = run(Policy.PARALLEL, 1, replace(RIG, shares_cores=shares_cores), tokens=400)
    assert result.summary.decode_tokens_per_s == pytest.approx(5 / round_s, rel=0.03)


@pytest.mark.parametrize(("on_gpu", "waits"), [(False, 4), (True, 1)])
def test_a_drafter_pays_the_host_for_each_step_on_a_cpu_and_each_chain_on_a_gpu(on_gpu, waits):
    drafter = ReplicaSpec(typed({1: 2, 512: 2}, on_gpu=on_gpu))
    rig = replace(RIG, drafter=drafter, drafter_host=Host(0.005, 0, 0, 0))
    speed = run(Policy.ORDINARY, 1, rig).summary.decode_tokens_per_s
    assert speed == pytest.approx(5 / (0.1 + 4 * 0.002 + waits * 0.005), rel=0.01)


def test_no_guess_after_a_wrong_one_is_accepted():
    transcript = synthetic(20, 41, 1, seed=0)
    guesses = [token + (index % 2 == 0) for index, token in enumerate(transcript.answer)]
    summary = rehearse(
        [replace(transcript, guesses=guesses)], RIG, Borrowing(Policy.ORDINARY)
    ).summary
    assert summary.accepted_length == 2


def test_only_auto_drafts_on_the_int8_copy():
    copy = typed({1: 1, 512: 1}, on_gpu=False).exact
    rig = replace(RIG, drafter=ReplicaSpec(structs.replace(DRAFTER, int8=copy)))
    assert run(Policy.ORDINARY, 0.8, rig) == run(Policy.ORDINARY, 0.8)
    assert (
        run(Policy.AUTO, 0.8, rig).drafter_busy_share < run(Policy.AUTO, 0.8).drafter_busy_share / 3
    )


def test_synthetic_text_has_its_acceptance_a_spread_of_confidence_and_nothing_to_copy():
    transcript = synthetic(10, 100_000, 0.8, seed=1)
    assert transcript.matches / 100_000 == pytest.approx(0.8, abs=0.01)
    assert mean(each > 0.9 for each in transcript.confidences) == pytest.approx(0.45, abs=0.03)
    assert run(Policy.AUTO, 0.75).summary.copied == 0


def test_repeated_text_is_copied_with_no_drafter_and_an_end_token_ends_it():
    answer = [5, 6, 7, 8] * 10 + [2]
    transcript = ScriptedRequest([5, 6, 7, 8], answer, answer, [1.0] * 41, max_tokens=500)
    result = rehearse([transcript], replace(RIG, drafter=None), Borrowing())
    assert (result.summary.completion_tokens, result.replies[0].finish_reason) == (41, "stop")
    assert result.summary.copied_accepted > 30


def test_a_wave_waits_for_its_longest_answer_and_a_steady_load_does_not():
    transcripts = [synthetic(5, tokens, 1, 0) for tokens in (30, 10, 10, 10)]
    waves, steady = (
        rehearse(transcripts, RIG, Borrowing(Policy.OFF), 2, waves=each, warm_up=transcripts[:1])
        for each in (True, False)
    )
    assert (waves.summary.wall_s, steady.summary.wall_s) == pytest.approx((4, 3))


def test_a_request_that_could_never_be_admitted_is_refused():
    with pytest.raises(CostError, match="121 tokens, and the target has room for 64"):
        run(Policy.OFF, 1, PairSpec(ReplicaSpec(TARGET, kv_tokens=64)))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_limits_are_the_fleet_configs(on_gpu):
    limits = ReplicaSpec(structs.replace(TARGET, on_gpu=on_gpu)).limits
    expected = ModelConfig(name="m", source="m").batch_limits(on_gpu)
    assert (limits.max_running_requests, limits.max_batch_tokens) == expected
