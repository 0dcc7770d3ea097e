"""A copy continues the latest of the longest matches with a request's own text."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_ray.engine.engine import Limits
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import Slots
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.ngrams import AHEAD, MATCH_LENGTHS
from tests.support.memory_fleet import make_request

OPENING = 7  # a text's first token counts as repeated before it, so it is found nowhere else
texts = st.lists(st.sampled_from([0, 1, 2**31 - 2]), min_size=1, max_size=30)


def naive(text):
    matches = [
        (length, end)
        for length in MATCH_LENGTHS
        for end in range(length, len(text))
        if text[end - length : end] == text[-length:]
    ]
    if not matches:
        return None
    (length, source), longer = max(matches), list(text)
    for index in range(len(AHEAD)):
        longer.append(longer[source + index])
    grades = [sum(each <= length + i for each in MATCH_LENGTHS) - 1 for i in range(len(AHEAD))]
    return longer[len(text) :], grades


def holding(*texts, window=8192):
    """In so wide a window, a short text's n-grams seldom share a bucket."""
    slots = Slots(len(texts), window)
    for slot, text in enumerate(texts):
        slots.occupy(slot, text, Sampling())
    running = dict.fromkeys(range(len(texts)), SimpleNamespace(request=make_request()))
    scheduler = SimpleNamespace(running=running)
    engine = SimpleNamespace(slots=slots, limits=Limits(window, 1), scheduler=scheduler, answers=[])
    return slots, Copier(engine), np.arange(len(texts))


def copies(copier, rows):
    """Tokens and grades, for each row."""
    found = [None] * len(rows)
    for draft in copier.propose(rows).values():
        for row, tokens, grades in zip(draft.rows, draft.tokens, draft.grades, strict=True):
            found[row] = tokens.tolist(), grades.tolist()
    return found


@settings(max_examples=100)
@given(st.lists(texts, min_size=1, max_size=3), st.integers(1, 3))
def test_growing_texts_are_each_continued_as_a_naive_search_would(parts, repeats):
    whole = [[OPENING, *part * repeats] for part in parts]
    slots, copier, rows = holding(*whole)
    for end in range(1, max(map(len, whole)) + 7, 7):
        slots.length[rows] = [min(end, len(text)) for text in whole]
        copier.index(rows)
        assert copies(copier, rows) == [naive(text[:end]) for text in whole]


def test_a_longer_match_beats_a_later_one():
    _, copier, rows = holding([OPENING, 1, 2, 3, 4, 9, 2, 5, 1, 2])
    copier.index(rows)
    [(tokens, grades)] = copies(copier, rows)
    assert (tokens[:2], grades[:2]) == ([3, 4], [1, 2])


def test_a_long_prompt_is_indexed_over_several_rounds():
    _, copier, rows = holding([*range(6000), 5990, 5991])
    copier.index(rows)
    assert copies(copier, rows) == [None]
    copier.index(rows)
    assert copies(copier, rows)[0][0][:3] == [5992, 5993, 5994]


def test_a_slots_next_request_is_offered_nothing_from_the_last_ones_text():
    slots, copier, rows = holding([OPENING, 1, 2, 3, *range(50, 90), 1, 2])
    copier.index(rows)
    assert copies(copier, rows)[0][0][:2] == [3, 50]

    slots.vacate(0)
    slots.occupy(0, [OPENING, 20, 21, 22, 23, 1, 2], Sampling())
    assert copies(copier, rows) == [None]
    copier.index(rows)
    assert copies(copier, rows) == [None]


def test_a_copy_that_reaches_the_end_of_its_text_loops_and_never_reads_past_it():
    slots, copier, rows = holding(list(range(50, 90)))
    slots.vacate(0)
    slots.occupy(0, [OPENING, 1, 2, 1], Sampling())
    copier.index(rows)
    assert copies(copier, rows)[0][0] == ([2, 1] * len(AHEAD))[: len(AHEAD)]
