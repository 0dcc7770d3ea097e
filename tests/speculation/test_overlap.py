"""Where outputs, stop strings and learning wait for the next pass, a client sees no difference."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.worker.commands import Cancel
from tests.support.memory_fleet import (
    MemoryFleet,
    make_engine,
    make_request,
    paired,
    plain,
    scripted_engine,
)

either_device = pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])


def alone(is_async, **limits):
    fleet = MemoryFleet()
    return fleet, fleet.add("target", scripted_engine(**limits), is_async=is_async)


def stopping(request, after):
    """With a stop string that is its scripted answer's next word, and the answer until then."""
    tokens = plain(scripted_engine(), request).tokens
    request = replace(request, stop=(f" w{tokens[after]}",))
    return request, plain(scripted_engine(), request)


def is_empty(node):
    engine = node.engine
    return not (engine.generations or engine.pool.used or engine.slots.length.any())


@pytest.mark.parametrize("policy", [Policy.OFF, Policy.ORDINARY, Policy.PARALLEL])
def test_texts_usage_scores_and_pieces_are_the_same_with_and_without_overlap(
    tiny, fair, expected, policy
):
    seeded = make_request(0, 30, sampling=Sampling(0.8, seed=7), logprobs=2, token_sources=True)
    stop = next(text for text in (p.text for p in expected(seeded).pieces[12:]) if text)
    requests = [
        seeded,
        replace(seeded, id="stopped", stop=(stop,)),
        make_request(1, 30, 40, logprobs=1, score_prompt=True),
        make_request(2, 30, grammar="start: /[a-m]{20}/", ignore_eos=False),
        make_request(3, 30, sampling=Sampling(frequency_penalty=1.0), interval_s=0.5),
    ]

    def answers(is_async):
        fleet = MemoryFleet()
        target = fleet.add("target", make_engine(tiny), policy=policy, is_async=is_async)
        fleet.pair((target, fleet.add("drafter", make_engine(fair), step_s=0.01)))
        target.submit(*requests)
        fleet.run()
        assert is_empty(target)
        return [fleet.answer(request.id) for request in requests]

    overlapped = answers(is_async=True)
    assert overlapped == answers(is_async=False)
    assert overlapped[1].finish_reason == "stop"
    for request, answer in zip(requests, overlapped, strict=True):
        assert (answer.text, answer.scores) == (expected(request).text, expected(request).scores)
    assert any(answer.usage.accepted for answer in overlapped) == (policy is not Policy.OFF)


@pytest.mark.usefixtures("eager_auto")
def test_auto_learns_during_the_next_pass_and_its_books_still_agree_with_the_answers():
    engines = scripted_engine(words=2), scripted_engine(words=2)  # so that there is much to copy
    fleet, target, _ = paired(*engines, policy=Policy.AUTO, is_async=True)
    requests = [make_request(n, 60 + 20 * n, token_sources=True) for n in range(3)]
    target.submit(*requests)
    fleet.run()

    answers, totals = [fleet.answer(each.id) for each in requests], target.status.totals
    assert [a.text for a in answers] == [plain(scripted_engine(words=2), r).text for r in requests]
    sources = [piece.source for answer in answers for piece in answer.pieces]
    assert totals.accepted == sum(a.usage.accepted for a in answers) == sources.count("drafter") > 0
    assert totals.copied == sum(answer.usage.copied for answer in answers)
    assert totals.copied_accepted == sources.count("copy") > 0


@pytest.mark.parametrize("max_tokens", [6, 60], ids=["that pass is its last", "in mid-answer"])
def test_a_stop_string_found_during_the_next_pass_drops_what_that_pass_adds(max_tokens):
    request, answer = stopping(make_request(0, max_tokens, logprobs=0, token_sources=True), after=4)
    fleet, target = alone(is_async=True, max_running_requests=1)
    target.submit(request, following := make_request(1, 10))
    fleet.run()

    assert sum(row.request == "r0" for [row] in target.plans) == 6
    assert (fleet.answer("r0"), len(answer.tokens), answer.finish_reason) == (answer, 5, "stop")
    assert [output.finish_reason for output in fleet.outputs["r0"]] == [None] * 4 + ["stop"]
    assert fleet.answer("r1") == plain(scripted_engine(), following)
    assert is_empty(target)


@either_device
def test_a_request_preempted_with_tokens_unsent_loses_and_repeats_none(is_async):
    limits = {"max_model_len": 128, "kv_blocks": 4}
    fleet, target, _ = paired(scripted_engine(**limits), scripted_engine(), is_async=is_async)
    fields = {"logprobs": 1, "token_sources": True, "interval_s": 1000}
    requests = [make_request(n, 70, 20 + 5 * n, **fields) for n in range(3)]
    target.submit(*requests)
    generations = list(target.engine.generations.values())
    fleet.run()

    assert [each.was_preempted for each in generations] == [False, True, True]
    for request in requests:
        answer, whole = fleet.answer(request.id), plain(scripted_engine(), request)
        assert replace(answer, usage=whole.usage, pieces=whole.pieces) == whole
        assert sum(piece.source == "drafter" for piece in answer.pieces) == answer.usage.accepted
        assert answer.usage.completion_tokens == len(answer.pieces) == 70
    assert sum(fleet.answer(r.id).usage.accepted for r in requests) == target.status.totals.accepted
    assert is_empty(target)


def test_a_request_whose_unsent_token_is_its_stop_ends_when_it_is_preempted():
    """Its fourth token is the first to need a second block, and there is none."""
    request, answer = stopping(make_request(1, 20, prompt_tokens=29), after=3)
    fleet, target = alone(is_async=True, max_model_len=64, kv_blocks=2)
    target.submit(make_request(0, 20), request)
    generation = target.engine.generations["r1"]
    fleet.run()

    assert generation.was_preempted
    assert fleet.answer("r1") == answer
    assert is_empty(target)


@either_device
@pytest.mark.parametrize("passes", [1, 4, 5], ids=["first token", "mid-answer", "last token"])
def test_a_cancelled_request_says_no_more_and_spares_the_others(is_async, passes):
    fleet, target = alone(is_async)
    target.submit(make_request(0, 5), kept := make_request(1, 12))
    fleet.run(lambda: len(target.plans) == passes)
    sent = len(fleet.outputs["r0"])
    target.worker.obey(Cancel("r0"))
    fleet.run()

    assert len(fleet.outputs["r0"]) == sent == passes - is_async
    assert fleet.answer("r1") == plain(scripted_engine(), kept)
    assert is_empty(target)


def test_an_id_that_is_cancelled_with_its_end_unsent_can_be_used_again():
    fleet, target = alone(is_async=True)
    target.submit(make_request(0, 1))
    fleet.run(lambda: target.plans)
    target.worker.obey(Cancel("r0"))
    target.submit(again := make_request(0, 9, prompt_tokens=20))
    fleet.run()

    assert fleet.answer("r0") == plain(scripted_engine(), again)


@either_device
def test_an_interval_merges_outputs_but_never_holds_back_the_first_or_the_last(is_async):
    fleet, target = alone(is_async, max_running_requests=2)
    for wave in range(2):  # the second takes over slots whose last output was just now
        eager = make_request(wave, 23)
        target.submit(eager, replace(eager, id=f"held{wave}", interval_s=0.45))
        fleet.run()

        times, eager_times = (fleet.output_times[id_] for id_ in (f"held{wave}", eager.id))
        assert replace(fleet.answer(f"held{wave}"), id=eager.id) == fleet.answer(eager.id)
        assert [len(each.tokens) for each in fleet.outputs[f"held{wave}"]] == [1, 5, 5, 5, 5, 2]
        assert (len(eager_times), times[0], times[-1]) == (23, eager_times[0], eager_times[-1])
        assert min(later - at for at, later in pairwise(times[:-1])) >= 0.45


@either_device
def test_an_interval_does_not_put_off_finding_a_stop_string(is_async):
    request, answer = stopping(make_request(interval_s=1000), after=4)
    fleet, target = alone(is_async)
    target.submit(request)
    fleet.run()

    assert fleet.answer("r0") == answer
    assert len(target.plans) == 5 + is_async
