"""A slot passes from one request to the next, and nothing of the first one's text goes with it."""

import pytest

from spectre_ray.channel.messages import Reply
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.speculation.settings import Verification
from spectre_ray.worker.commands import Cancel
from tests.support.memory_fleet import make_engine, make_request, paired, plain, scripted_engine


def speaking(name, letters, tokens, **fields):
    """Its prompt has only these letters, and so have its answer and any honest draft for it."""
    sampling = Sampling(1.0, top_k=2, logit_bias=dict.fromkeys(letters, 50.0))
    return Request(name, letters * 4, tokens, sampling, cache_salt=name.encode(), **fields)


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize(
    ("policy", "verification"),
    [(Policy.AUTO, Verification.SHARED_NOISE), (Policy.PARALLEL, Verification.REJECTION)],
)
@pytest.mark.usefixtures("eager_auto")
def test_no_draft_copy_or_score_has_a_token_of_the_slots_last_holder(
    tiny, fair, policy, verification, is_async
):
    engines = make_engine(tiny, max_running_requests=1), make_engine(fair)
    fleet, target, _ = paired(*engines, policy=policy, verification=verification, is_async=is_async)
    letters = {"long": [50, 51], "cancelled": [60, 61], "short": [70, 71]}
    scored = {"logprobs": 0, "score_prompt": True}
    target.submit(speaking("long", letters["long"], 60, **scored))
    target.submit(speaking("cancelled", letters["cancelled"], 60, logprobs=0))
    target.submit(speaking("short", letters["short"], 40, **scored))
    fleet.run_to("cancelled", 30)
    target.worker.obey(Cancel("cancelled"))
    fleet.run()

    rows = [row for [row] in target.plans]
    for name, own in letters.items():
        answer = fleet.answer(name)
        assert {token for row in rows if row.request == name for token in row.draft} == set(own)
        prompt = [] if name == "cancelled" else own * 4
        assert [score.token for score in answer.scores] == prompt + answer.tokens
        assert answer.usage.drafted
    assert fleet.answer("short").usage.copied or policy is not Policy.AUTO
    assert {row.slot for row in rows} == {0}


def test_a_reply_holds_nothing_past_the_end_of_each_rows_draft():
    """Near their ends, short requests ask for less than others, in slots that long ones had."""
    fleet, target, _ = paired(scripted_engine(), scripted_engine(), policy=Policy.ORDINARY)
    for lengths in ([60] * 4, [8, 13, 19, 30]):
        target.submit(*(make_request(length + n, length) for n, length in enumerate(lengths)))
        fleet.run()
        fleet.idle(1)

    spare = [
        token
        for reply in fleet.messages(Reply)
        for tokens, count in zip(reply.tokens.reshape(reply.shape), reply.counts, strict=True)
        for token in tokens[count:]
    ]
    assert set(spare) == {0}


def test_a_late_reply_for_a_slots_last_holder_is_not_its_next_ones_draft():
    """The drafter is never wrong, so a draft that is rejected was made for another request."""
    engines = scripted_engine(max_running_requests=1), scripted_engine(acceptance=1)
    fleet, target, _ = paired(*engines, policy=Policy.ORDINARY, is_async=True)
    target.submit(make_request(0, 16))
    fleet.run()
    late = fleet.messages(Reply)[0]
    fleet._carry = lambda message: [(0, late)] * isinstance(message, Reply) + [(0, message)]
    target.submit(request := make_request(1, 16))
    fleet.run()

    answer = fleet.answer("r1")
    assert answer.usage.accepted == answer.usage.drafted == 12
    assert answer.text == plain(scripted_engine(), request).text
