"""Whatever `auto` drafts, copies or trims, the answer is that of plain decoding."""

import json
from itertools import cycle

import pytest
from msgspec.structs import replace

from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Dialect
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Lending
from tests.support.checkpoints import END_TOKEN
from tests.support.memory_fleet import Faults, MemoryFleet, make_engine, make_request, paired

A, B = (3 + ord(letter) - ord("!") for letter in "ab")
LOOPING = Sampling(1.0, seed=1, logit_bias={A: 30.0, B: 30.0})  # so copies are often right
SCHEMA = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 9, "maxItems": 9}
RULES = {
    "frequency penalty": {"sampling": replace(LOOPING, frequency_penalty=1.5)},
    "repetition penalty": {"sampling": Sampling(repetition_penalty=0.3)},
    "min_tokens": {
        "sampling": Sampling(logit_bias={A: 50.0, END_TOKEN: 100.0}, min_tokens=23),
        "ignore_eos": False,
    },
    "stop": {"sampling": Sampling(logit_bias={A: 50.0}), "stop": ("a" * 21,)},
    "max_tokens": {"sampling": Sampling(logit_bias={A: 50.0}), "max_tokens": 21},
    "logprobs": {"sampling": LOOPING, "logprobs": 2},
    "grammar": {
        "sampling": Sampling(0.8, seed=3),
        "grammar": write_grammar(SCHEMA, None, Dialect(), lambda _: None),
        "ignore_eos": False,
        "max_tokens": 150,
    },
}


def auto_fleet(tiny, drafter, int8_copy=False, **settings):
    if drafter is None:
        fleet = MemoryFleet()
        return fleet, fleet.add("target", make_engine(tiny), policy=Policy.AUTO)
    engines = make_engine(tiny), make_engine(drafter, int8_copy=int8_copy)
    return paired(*engines, policy=Policy.AUTO, **settings)[:2]


def total(fleet, requests, count):
    return sum(getattr(fleet.answer(request.id).usage, count) for request in requests)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("int8_copy", [False, True], ids=["exact", "int8"])
@pytest.mark.parametrize("drafter", ["tiny", "fair", "poor"])
def test_auto_gives_the_tokens_of_plain_decoding(
    request, tiny, expected, drafter, int8_copy, batch
):
    fleet, target = auto_fleet(tiny, request.getfixturevalue(drafter), int8_copy)
    samplings = Sampling(0.8, top_p=0.9, top_k=40, seed=7), Sampling()
    requests = [make_request(n, 40, 10 + 8 * n, sampling=samplings[n % 2]) for n in range(batch)]
    target.submit(*requests)
    fleet.run()

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    drafted, accepted = (total(fleet, requests, count) for count in ("drafted", "accepted"))
    if drafter == "tiny":
        assert accepted > 0 if int8_copy else accepted == drafted > 0
    elif drafter == "fair":
        assert 0 < accepted < drafted
    else:
        assert accepted < drafted / 2


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("batch", [1, 8])
def test_copies_alone_give_the_tokens_of_plain_decoding(tiny, expected, batch, temperature):
    fleet, target = auto_fleet(tiny, None)
    sampling = replace(LOOPING, temperature=temperature)
    requests = [make_request(n, 40, sampling=sampling) for n in range(batch)]
    target.submit(*requests)
    fleet.run()

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    assert 0 < total(fleet, requests, "copied_accepted") < total(fleet, requests, "copied")


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("drafter", ["tiny", "poor", None])
def test_a_rule_holds_at_every_drafted_or_copied_position(request, tiny, expected, drafter, rule):
    fleet, target = auto_fleet(tiny, drafter and request.getfixturevalue(drafter))
    asked = make_request(**RULES[rule])
    target.submit(asked)
    fleet.run()

    answer, plain = fleet.answer("r0"), expected(asked)
    assert replace(answer, usage=plain.usage) == plain
    assert answer.usage.completion_tokens == plain.usage.completion_tokens
    assert answer.usage.accepted + answer.usage.copied_accepted > 0
    assert answer.usage.drafted if drafter else answer.usage.copied
    if rule == "grammar":
        assert len(json.loads(answer.text)) == 9


@pytest.mark.parametrize("seed", range(3))
def test_a_bad_network_changes_no_output_and_leaks_no_block(tiny, fair, expected, seed):
    rate = 0.04 * (1 + seed)
    fleet, target, drafter = paired(
        make_engine(tiny, kv_blocks=blocks_for(256)),
        make_engine(fair, int8_copy=True, kv_blocks=blocks_for(256)),
        faults=Faults(seed=seed),
        lending=Lending(session_idle_s=3),
        policy=Policy.AUTO,
        breaker_rounds=3,
    )
    requests = [make_request(n, 50, 5 + 9 * n, sampling=Sampling(n % 2, seed=1)) for n in range(4)]
    target.submit(*requests)
    fleet.run(lambda: target.status.totals.accepted)  # so that `auto` has a reason to persist
    fleet.faults, accepted = Faults(rate, rate, rate, rate), target.status.totals.accepted
    fleet.run()
    fleet.idle(4)

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    assert target.status.totals.accepted > accepted
    assert target.status.borrowed[0].tally.missed_deadlines > 0
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0


@pytest.mark.parametrize("other", [Policy.OFF, Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID])
@pytest.mark.usefixtures("eager_auto")
def test_switching_the_policy_in_mid_request_changes_no_token(tiny, fair, expected, other):
    fleet, target = auto_fleet(tiny, fair, int8_copy=True)
    requests = [make_request(0, sampling=LOOPING), make_request(1), make_request(2, 60, 40)]
    target.submit(*requests)
    for policy in cycle([Policy.AUTO, other]):
        target.worker.target.set_policy(policy)
        passes = len(target.plans) + 6
        fleet.run(lambda end=passes: len(target.plans) >= end or not target.engine.generations)
        if not target.engine.generations:
            break

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    assert 0 < total(fleet, requests, "accepted") < total(fleet, requests, "drafted")
    assert total(fleet, requests, "copied") > 0
