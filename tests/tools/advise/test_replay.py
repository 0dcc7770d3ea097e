from dataclasses import replace

import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host, typed
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.tools.advise import replay, timing
from spectre_ray.tools.advise.examples import Example
from spectre_ray.tools.advise.replay import MIN_ANSWERS, Replay, judge
from spectre_ray.tools.advise.result import Verdict
from spectre_ray.tools.advise.teacher_forcing import TeacherForcing
from spectre_ray.tools.sim.rehearsal import PairSpec, ReplicaSpec, rehearse
from spectre_ray.tools.sim.scripts import ScriptedRequest, synthetic
from tests.support.memory_fleet import make_engine, make_request, paired, plain


def rig(target_ms, drafter_ms):
    costs = (typed(each, on_gpu=False) for each in (target_ms, drafter_ms))
    return PairSpec(
        *(ReplicaSpec(each, max_running_requests=8) for each in costs), host=Host(0, 0, 0, 0)
    )


FLAT = rig({1: 100, 96: 100}, {1: 5, 96: 5})
KNEE = rig({1: 100, 4: 100, 96: 2400}, {1: 5, 4: 5, 96: 120})


def guesser(folder, window=512, ends=()):
    model = load_model(Checkpoint(folder), CpuKernels(), max_positions=512)
    return TeacherForcing(model, window, frozenset(ends))


def logged(folder, request):
    answer = plain(make_engine(folder), request).tokens
    return Example(request.prompt, answer, len(answer), (), False)


def finding(rig, acceptance, prompt=8, answer=24, likely_end=None):
    transcripts = [synthetic(prompt, answer, acceptance, seed) for seed in range(MIN_ANSWERS)]
    return Replay(None, 1).finding(transcripts, rig, likely_end)


@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.PARALLEL])
def test_a_replay_accepts_the_very_tokens_that_real_engines_do(tiny, fair, policy):
    request = make_request(max_tokens=60, prompt_tokens=90)
    fleet, target, _ = paired(
        make_engine(tiny), make_engine(fair), draft_step_s=0.005, policy=policy
    )
    target.submit(request)
    fleet.run()
    live = fleet.answer(request.id).usage

    transcript = guesser(fair).script(logged(tiny, request))
    replayed = rehearse([transcript], FLAT, Borrowing(policy)).summary
    assert 0 < live.accepted < live.drafted
    assert (replayed.accepted, replayed.drafted) == (live.accepted, live.drafted)


def test_a_shared_prefix_changes_no_guess(tiny, fair):
    first = logged(tiny, make_request(prompt_tokens=50, max_tokens=10))
    second, reused = replace(first, prompt=first.prompt[:40] + [9] * 20), guesser(fair)
    for example in (first, second, second):
        assert reused.script(example) == guesser(fair).script(example)


def test_a_short_window_is_reopened_until_every_position_has_a_guess(tiny):
    example = logged(tiny, make_request(prompt_tokens=20, max_tokens=100))
    transcript = guesser(tiny, window=64).script(example)
    assert list(transcript.guesses[:45]) == example.answer[:45]
    assert 45 <= transcript.matches < len(transcript.guesses) == 100


def test_a_guess_of_any_end_token_ends_the_answer(tiny):
    example = logged(tiny, make_request(prompt_tokens=20, max_tokens=1))
    [guess] = example.answer
    ended = replace(example, answer=[guess - 1], max_tokens=9)
    assert guesser(tiny, ends=[guess - 1, guess]).script(ended).matches == 1
    assert guesser(tiny, ends=[guess - 1]).script(ended).matches == 0
    assert guesser(tiny, ends=[guess]).script(ended).matches == 0


def test_the_search_stops_at_the_requests_that_the_kv_holds():
    cramped = replace(FLAT, target=replace(FLAT.target, kv_tokens=3 * 64))
    found = finding(cramped, 0.8, prompt=44, answer=20, likely_end=8)
    assert (found.max_concurrency, list(found.drafter_gain_by_concurrency)) == (3, [1, 2])


def test_a_long_log_is_replayed_in_part_and_its_acceptance_counts_it_all(monkeypatch):
    monkeypatch.setattr(replay, "_ASKED_TOKENS", 60)
    lone = replace(FLAT, target=replace(FLAT.target, max_running_requests=1))
    right, wrong = ([synthetic(8, 10, acceptance, 0)] * 6 for acceptance in (1, 0))
    found = Replay(None, 1).finding(right + wrong + right[:2] * 2, lone, None)
    assert (found.answers, found.acceptance) == (16, 10 / 16)
    assert found.gain == Replay(None, 1).finding(right, lone, None).gain


def test_a_verdict_takes_several_answers_and_a_refusal_quotes_no_gain():
    assert judge(2, 2, 0.9, MIN_ANSWERS - 1)[0] is Verdict.TOO_FEW
    verdict, reason = judge(1.04, 1.1, 0.9, MIN_ANSWERS)
    assert verdict is Verdict.DONT
    assert reason.endswith("adds under 5% end to end")


def test_the_gain_ends_where_the_multipliers_bind_wherever_the_search_starts():
    scripts = [synthetic(8, 24, 0.8, seed) for seed in range(MIN_ANSWERS)]
    shared = Replay(None, 1)  # which rehearses plain decoding and copying once
    for likely_end in (None, 8):
        found = shared.finding(scripts, KNEE, likely_end)
        assert (found.verdict, found.gain_ends_at) == (Verdict.USE, 4)
    assert finding(FLAT, 0.8, answer=12, likely_end=8).gain_ends_at is None


def test_long_prompts_with_short_answers_gain_little():
    found = finding(KNEE, 0.9, prompt=1500, answer=20)
    assert found.gain.decode > 1.5 > 1.05 > found.gain.end_to_end
    assert found.verdict is Verdict.DONT
    assert "reading prompts" in found.reason


def test_what_copying_gains_is_no_credit_to_a_useless_drafter():
    answer = [5, 6, 7, 8] * 10
    transcripts = [ScriptedRequest([5, 6, 7], answer, [0] * 40, [0.1] * 40)] * MIN_ANSWERS
    found = Replay(None, 1).finding(transcripts, FLAT, None)
    assert found.gain.end_to_end > 2
    assert (found.verdict, found.acceptance, found.gain_ends_at) == (Verdict.DONT, 0, 1)


def test_a_stand_ins_timings_are_scaled_to_the_whole_model(tiny, monkeypatch):
    monkeypatch.setattr(timing, "_STAND_IN_BYTES", 1)
    outline, now = Checkpoint(tiny).outline, [0.0]
    subject = timing.stand_in(outline, CpuKernels(), Dtype.BFLOAT16)
    forward = subject.model.forward

    def slow(batch, cache):
        tokens, context = len(batch.tokens), int(batch.positions[0])
        now[0] += 1 + tokens + context * (1e-3 + 1e-4 * tokens)
        return forward(batch, cache)

    subject.model.forward = slow
    [costs] = timing.measure([subject], clock=lambda: now[0])
    layer = 64 * (2 * (4 + 2) * 16 + 3 * 120)
    scale = (2 * layer + 64 * 259) / (layer + 64 * 256)
    assert costs.seconds(Shape(8)) == pytest.approx(9 * scale)
    assert (costs.context_s, costs.attention_s) == pytest.approx((2e-3, 2e-4))
