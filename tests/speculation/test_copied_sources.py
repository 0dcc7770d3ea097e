"""Copies from a request's prediction, and from earlier answers."""

import numpy as np
import pytest
from msgspec.structs import replace

from spectre_ray.controller.acceptance import CopiedFrom
from spectre_ray.controller.estimates import Estimates
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import MAX_RUN
from spectre_ray.speculation.earlier_answers import EarlierAnswers, scope_of
from spectre_ray.speculation.ngrams import BACK, hashes_of
from spectre_ray.speculation.prediction import Prediction
from tests.support.memory_fleet import (
    MemoryFleet,
    make_engine,
    make_request,
    paired,
    plain,
    scripted_engine,
)

REQUEST = make_request(max_tokens=200)
ANSWER = plain(scripted_engine(), REQUEST).tokens
LIMITS = {"free_tokens": 48}


def answers(*requests, token_s=0.0005, **limits):
    """One after another, from a replica with no drafter."""
    fleet = MemoryFleet()
    target = fleet.add(
        "target", scripted_engine(**LIMITS | limits), 0.02, token_s, policy=Policy.AUTO
    )
    for request in requests:
        target.submit(request)
        fleet.run()
    return [fleet.answer(request.id) for request in requests], target.plans


@pytest.mark.parametrize(
    "prediction",
    [
        ANSWER,
        [*ANSWER[:60], 5, 6, *ANSWER[61:]],
        [*ANSWER[:60], *range(300), *ANSWER[60:]],
        [*ANSWER[:60], *ANSWER[70:]],
        [*ANSWER[100:], *ANSWER[:100]],
        ANSWER[8:],
    ],
    ids=["right", "a changed name", "cut text", "added text", "moved text", "a preamble"],
)
def test_a_prediction_finds_its_place_again_after_an_edit(prediction):
    [answer], plans = answers(replace(REQUEST, prediction=prediction))

    assert answer.tokens == ANSWER
    assert 160 < answer.usage.predicted_accepted == answer.usage.copied_accepted
    assert answer.usage.predicted == sum(row.copied for [row] in plans)
    assert len(plans) < 32
    assert max(row.copied for [row] in plans) == MAX_RUN - 1


def test_a_wrong_prediction_has_few_of_its_tokens_verified():
    shuffled = np.random.default_rng(0).permutation(ANSWER).tolist()
    [answer], _ = answers(replace(REQUEST, prediction=shuffled), token_s=0.004, free_tokens=6)

    assert answer.tokens == ANSWER
    assert answer.usage.predicted_accepted <= answer.usage.predicted < len(ANSWER) / 8


def test_one_clients_misleading_predictions_cost_the_next_request_nothing():
    copying = Estimates(slots=2, free_tokens=6, on_cpu=True).copying
    grades = np.full((1, 40), 6, np.uint8)

    def chances(slot):
        return [each.chances(np.array([slot]), grades)[0, 0] for each in copying.values()]

    before = chances(1)
    copying[CopiedFrom.PREDICTION].observe(np.zeros(40, int), grades[0], np.zeros(40, bool))

    assert chances(1) == before
    assert chances(0)[CopiedFrom.PREDICTION] < before[CopiedFrom.PREDICTION] - 0.1


def test_a_prediction_keeps_its_place_among_lines_that_repeat():
    line = list(range(100, 130))
    text = [1, 2, 3, 4, *line, 5, *line, 6, *line, 7]
    prediction = Prediction(text)

    assert [prediction.after(np.array(text[:end]))[1][0] for end in range(1, len(text))] == text[1:]
    assert prediction.after(np.array(text)) is None


@pytest.mark.usefixtures("eager_auto")
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, seed=1, frequency_penalty=0.5)])
def test_beside_a_drafter_and_with_real_weights_no_answer_changes(tiny, fair, sampling):
    request = make_request(max_tokens=150, sampling=sampling)
    expected = plain(make_engine(tiny), request).tokens
    prediction = [*expected[:50], 2**31 - 1, *expected[52:]]
    fleet, target, _ = paired(
        make_engine(tiny, remembered_tokens=999), make_engine(fair), policy=Policy.AUTO
    )
    for each in (replace(request, prediction=prediction), replace(request, id="again")):
        target.submit(each)
        fleet.run()
    first, again = fleet.answer("r0"), fleet.answer("again")

    assert first.tokens == again.tokens == expected
    assert min(first.usage.predicted_accepted, again.usage.copied_accepted) > 90
    assert again.usage.predicted == 0


@pytest.mark.parametrize(
    ("first", "limit", "is_copied"),
    [
        ({}, 1000, True),
        ({"cache_salt": b"another key's"}, 1000, False),
        ({"speculation": False}, 1000, False),
        ({}, 0, False),
    ],
    ids=["the same key", "another key", "declined", "switched off"],
)
def test_an_earlier_answer_drafts_only_for_its_own_key(first, limit, is_copied):
    (_, again), _ = answers(
        replace(REQUEST, **first), replace(REQUEST, id="r1"), remembered_tokens=limit
    )

    assert again.tokens == ANSWER
    assert again.usage.copied_accepted > 180 if is_copied else again.usage.copied_accepted < 3


def test_a_slots_next_request_does_not_get_the_last_ones_prediction():
    (_, again), _ = answers(replace(REQUEST, prediction=ANSWER), replace(REQUEST, id="r1"))

    assert again.usage.predicted == 0


def following(earlier, scope, text):
    recent = np.array(text, np.int32)[np.maximum(len(text) - BACK, 0)]
    found = earlier.find(hashes_of(recent[None]), np.array([scope]))
    return found and found.tokens[0, : found.counts[0]].tolist()


def test_the_oldest_answers_make_way_and_no_copy_runs_past_its_answer():
    earlier, prompt = EarlierAnswers(100), np.array([7, 8], np.int32)
    for start in (100, 200, 300):
        earlier.add(3, prompt, np.arange(start, start + 40, dtype=np.int32))

    assert following(earlier, 3, range(100, 110)) is None
    assert following(earlier, 3, range(200, 237)) == [237, 238, 239]
    assert following(earlier, 3, [7, 8])[:2] == [300, 301]


def test_even_colliding_hashes_give_no_token_to_another_key(monkeypatch):
    earlier = EarlierAnswers(100)
    locate = earlier._locate
    monkeypatch.setattr(earlier, "_locate", lambda hashes, scopes: locate(hashes, scopes * 0 + 1))
    earlier.add(scope_of(b"a"), np.array([7], np.int32), np.arange(40, dtype=np.int32))

    assert following(earlier, scope_of(b"a"), range(38)) == [38, 39]
    assert following(earlier, scope_of(b"b"), range(38)) is None
