"""Penalties, logprobs and grammars hold at every position of a pass."""

import json
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Dialect
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.speculation.settings import Verification
from tests.support.checkpoints import END_TOKEN
from tests.support.memory_fleet import MemoryFleet, make_engine, paired, plain

REPETITIVE = [40, 41, 42] * 8
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 30, "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
GRAMMAR = write_grammar(SCHEMA, None, Dialect(), lambda _: None)


@pytest.fixture(scope="module")
def reference(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


def speculated(tiny, drafter, request, policy=Policy.HYBRID, **borrowing):
    fleet, target, _ = paired(make_engine(tiny), make_engine(drafter), policy=policy, **borrowing)
    target.submit(request)
    fleet.run()
    return fleet.answer(request.id)


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "rule",
    [
        {"frequency_penalty": 1.5},
        {"presence_penalty": -1.0},
        {"repetition_penalty": 1.5},
        {"logit_bias": {50: 4.0, 51: -100.0}},
        {"logit_bias": {END_TOKEN: 100.0}, "min_tokens": 23},
    ],
)
@pytest.mark.parametrize("drafter", ["tiny", "poor"])
def test_a_rule_gives_the_same_tokens_with_speculation(
    request, tiny, expected, drafter, rule, temperature
):
    bare = Request(
        "r", REPETITIVE, 40, Sampling(temperature, seed=7), ignore_eos="min_tokens" not in rule
    )
    ruled = replace(bare, sampling=replace(bare.sampling, **rule))
    answer = speculated(tiny, request.getfixturevalue(drafter), ruled, Policy.ORDINARY)

    assert answer.tokens == expected(ruled).tokens
    assert answer.tokens != expected(bare).tokens
    if drafter == "tiny":  # it follows the same rule, so all but drafts past the end are accepted
        assert answer.usage.accepted > max(0, answer.usage.drafted - 5)
    else:
        assert answer.usage.accepted < answer.usage.drafted


def test_penalties_follow_their_definitions(tiny, reference):
    sampling = Sampling(presence_penalty=0.4, frequency_penalty=-0.7, repetition_penalty=1.3)
    answer = speculated(tiny, tiny, Request("r", REPETITIVE, 40, sampling, ignore_eos=True)).tokens

    for index, logits in enumerate(reference(REPETITIVE + answer)[len(REPETITIVE) - 1 : -1]):
        for token in set(REPETITIVE + answer[:index]):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token, count in Counter(answer[:index]).items():
            logits[token] -= 0.4 - 0.7 * count
        assert answer[index] == logits.argmax()


def test_min_tokens_holds_off_the_end_and_stop_strings(tiny):
    eager = Sampling(logit_bias={END_TOKEN: 100.0}, min_tokens=9)
    assert len(speculated(tiny, tiny, Request("r", REPETITIVE, 80, eager)).tokens) == 10

    letter = 3 + ord("a") - ord("!")
    stuck = Request(
        "r", [letter], 80, Sampling(logit_bias={letter: 100.0}, min_tokens=9), stop=("a",)
    )
    answer = speculated(tiny, tiny, stuck)
    assert (answer.text, answer.finish_reason) == ("a" * 8, "stop")


def test_min_p_keeps_only_tokens_near_the_best(tiny, reference):
    request = Request("r", REPETITIVE, 100, Sampling(1.0, min_p=0.3), ignore_eos=True)
    answer = speculated(tiny, tiny, request).tokens
    p = reference(REPETITIVE + answer)[len(REPETITIVE) - 1 : -1].softmax(-1)
    shares = p[range(100), answer] / p.max(-1).values
    assert 0.299 < shares.min() < 0.5


@pytest.mark.parametrize("drafter", ["tiny", "poor"])
def test_logprobs_are_the_targets_with_one_entry_for_each_token(request, tiny, reference, drafter):
    sampling = Sampling(0.7, seed=1, frequency_penalty=0.5)
    asked = Request("r", REPETITIVE, 41, sampling, ignore_eos=True, logprobs=3)
    answer = speculated(tiny, request.getfixturevalue(drafter), asked)
    expected = reference(REPETITIVE + answer.tokens)[len(REPETITIVE) - 1 : -1].log_softmax(-1)

    assert answer.usage.drafted
    assert (answer.usage.accepted == answer.usage.drafted) == (drafter == "tiny")
    assert answer.scores == plain(make_engine(tiny), asked).scores
    assert [score.token for score in answer.scores] == answer.tokens
    for score, row in zip(answer.scores, expected, strict=True):
        assert score.logprob == pytest.approx(row[score.token].item(), abs=1e-4)
        assert [other.token for other in score.top] == row.topk(3).indices.tolist()


def test_no_logprob_is_sent_for_tokens_past_the_end(tiny):
    eager = Sampling(logit_bias={END_TOKEN: 100.0}, min_tokens=7)
    answer = speculated(tiny, tiny, Request("r", REPETITIVE, 80, eager, logprobs=0))
    assert answer.usage.drafted > answer.usage.accepted
    assert [score.token for score in answer.scores] == answer.tokens


@pytest.mark.parametrize("max_tokens", [0, 1, 60])
def test_a_prompt_is_scored_whole_despite_chunks_cache_and_preemption(tiny, reference, max_tokens):
    prompt = list(range(5, 100))
    fleet = MemoryFleet()
    node = fleet.add("only", make_engine(tiny, max_batch_tokens=8, kv_blocks=6, max_model_len=192))
    node.submit(Request("warm", prompt, 1))
    fleet.run()
    node.submit(
        Request("other", list(range(150, 244)), 60, ignore_eos=True),
        Request("r", prompt, max_tokens, ignore_eos=True, logprobs=1, score_prompt=True),
    )
    fleet.run()

    answer = fleet.answer("r")
    tokens = prompt + answer.tokens
    expected = reference(tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    assert (len(answer.tokens), answer.finish_reason) == (max_tokens, "length")
    assert [score.token for score in answer.scores] == tokens
    assert answer.scores[0].logprob is None
    assert [s.logprob for s in answer.scores[1:]] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID])
@pytest.mark.parametrize("drafter", ["tiny", "poor"])
def test_drafts_that_would_break_a_schema_leave_the_same_valid_json(
    request, tiny, expected, drafter, policy
):
    asked = Request("r", REPETITIVE, 220, Sampling(0.8, seed=3), grammar=GRAMMAR)
    answer = speculated(tiny, request.getfixturevalue(drafter), asked, policy)

    assert answer.text == expected(asked).text
    assert answer.finish_reason == "stop"
    assert list(json.loads(answer.text)) == ["name", "age"]
    if drafter == "tiny":
        assert 0 < answer.usage.accepted < answer.usage.drafted


def test_rejection_sampling_keeps_to_the_schema(tiny):
    asked = Request("r", REPETITIVE, 220, Sampling(0.8), grammar=GRAMMAR)
    answer = speculated(tiny, tiny, asked, verification=Verification.REJECTION)
    assert 0 < answer.usage.accepted < answer.usage.drafted
    assert 0 <= json.loads(answer.text)["age"] <= 120


def test_a_schema_holds_across_a_resume(tiny):
    asked = Request("r", REPETITIVE, 220, Sampling(0.8), grammar=GRAMMAR)
    whole = plain(make_engine(tiny), asked).tokens
    assert plain(make_engine(tiny), replace(asked, resume=whole[:25])).tokens == whole[25:]


def test_a_bad_grammar_fails_only_its_own_request(tiny):
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny))
    target.submit(
        Request("bad", [5], 9, grammar="start: ("), Request("good", [5], 9, ignore_eos=True)
    )
    fleet.run()
    assert (fleet.answer("bad").finish_reason, bool(fleet.answer("bad").error)) == ("error", True)
    assert len(fleet.answer("good").tokens) == 9
    assert target.status.kv_blocks_used == 0
