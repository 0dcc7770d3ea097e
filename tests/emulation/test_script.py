"""An emulated model's answers, and how often its drafter guesses them."""

import numpy as np
import pytest

from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.request import Sampling

WORDS = np.arange(100, 600, dtype=np.int32)
REQUESTS = [Sampling(fingerprint=fingerprint) for fingerprint in (*range(31), 2**32 - 1)]
POSITIONS = np.tile(np.arange(2048), (len(REQUESTS), 1))


def judged(acceptance):
    script = RandomScript(WORDS, acceptance)
    guesses, confidences = script.guesses(REQUESTS, POSITIONS)
    assert np.isin(guesses, WORDS).all()
    return guesses == script.answers(REQUESTS, POSITIONS), confidences


def test_an_answer_depends_on_its_request_and_position_and_on_nothing_else():
    answers = RandomScript(WORDS).answers(REQUESTS, POSITIONS)
    part = RandomScript(WORDS, acceptance=0.1).answers(REQUESTS[5:6], POSITIONS[:1, 70:90])

    assert part.tolist() == answers[5:6, 70:90].tolist()
    assert np.unique(answers).tolist() == WORDS.tolist()
    assert (answers[1:] == answers[:-1]).mean() < 2 / len(WORDS)


@pytest.mark.parametrize("acceptance", [0.1, 0.5, 0.8, 0.95])
def test_guesses_are_right_as_often_as_was_set(acceptance):
    assert judged(acceptance)[0].mean() == pytest.approx(acceptance, abs=0.015)


@pytest.mark.parametrize("acceptance", [0, 1])
def test_a_drafter_can_be_always_wrong_or_always_right(acceptance):
    assert (judged(acceptance)[0] == acceptance).all()


def test_a_guess_is_right_as_often_as_its_confidence_says():
    is_right, confidences = judged(0.8)
    for low in (0, 0.25, 0.5, 0.75):
        chosen = (low <= confidences) & (confidences < low + 0.25)
        assert is_right[chosen].mean() == pytest.approx(confidences[chosen].mean(), abs=0.03)


def test_easy_and_hard_stretches_make_misses_come_together():
    is_right, _ = judged(0.8)

    def after_a_miss(distance):
        return is_right[:, distance:][~is_right[:, :-distance]].mean()

    assert after_a_miss(1) < 0.75
    assert after_a_miss(40) == pytest.approx(0.8, abs=0.02)
