"""A copy continues the latest of the longest matches with a request's own text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_ray.speculation.copying import MATCH_LENGTHS, Copier

tokens = st.sampled_from([0, 1, 0xD800])  # the last is a surrogate when spelt
texts = st.lists(tokens, min_size=1, max_size=30)


def naive(text, count):
    matches = [
        (length, end)
        for length in MATCH_LENGTHS
        for end in range(length, len(text))
        if text[end - length : end] == text[-length:]
    ]
    if not matches:
        return [], []
    (length, source), longer = max(matches), list(text)
    for index in range(count):
        longer.append(longer[source + index])
    grades = [sum(each <= length + i for each in MATCH_LENGTHS) - 1 for i in range(count)]
    return longer[len(text) :], grades


@settings(max_examples=100)
@given(texts, st.integers(1, 3), st.lists(tokens, max_size=4), st.integers(0, 15))
def test_a_growing_text_is_continued_as_a_naive_search_would(part, repeats, draft, count):
    copier, text = Copier(), part * repeats
    for end in [*range(1, len(text), 7), len(text)]:
        assert copier.continuation(text[:end], draft, count) == naive(text[:end] + draft, count)


def test_a_longer_match_beats_a_later_one():
    assert Copier().continuation([1, 2, 3, 4, 9, 2, 5, 1], [2], 2) == ([3, 4], [1, 2])


def test_a_drafted_id_beyond_unicode_matches_nothing():
    assert Copier().continuation([1, 2, 1], [2**31 - 1], 4) == ([], [])
