from collections import Counter

import pytest

from spectre_ray.router.requests import Candidate, rank

PREFIXES = [f"prefix {n}".encode() for n in range(300)]


def best(candidates, prefix=b"prefix"):
    return rank(candidates, prefix)[0].id


def idle(ids):
    return [Candidate(id_, 0) for id_ in ids]


def test_prefixes_spread_evenly_and_keep_their_homes_in_any_order():
    homes = [best(idle("abc"), prefix) for prefix in PREFIXES]
    assert homes == [best(idle("cba"), prefix) for prefix in PREFIXES]
    assert all(70 < count < 130 for count in Counter(homes).values())


def test_losing_a_replica_moves_only_its_own_prefixes():
    for prefix in PREFIXES:
        assert best(idle("abc"), prefix) in ("c", best(idle("ab"), prefix))


@pytest.mark.parametrize(("queued", "stays"), [(1, True), (2, False)])
def test_a_cached_prefix_is_worth_waiting_behind_one_request_but_not_two(queued, stays):
    home, other = (candidate.id for candidate in rank(idle("ab"), b"prefix"))
    assert best([Candidate(home, queued), Candidate(other, 0)]) == (home if stays else other)


def test_uneven_replicas_are_ranked_by_load():
    ranked = rank([Candidate("a", 9), Candidate("b", 1), Candidate("c", 5)], b"")
    assert [candidate.id for candidate in ranked] == ["b", "c", "a"]


@pytest.mark.parametrize(("queued", "chosen"), [(0, "free"), (2, "free"), (8, "lent")])
def test_a_lent_replica_is_spared_until_its_sibling_is_swamped(queued, chosen):
    candidates = [Candidate("lent", 0, lent=True), Candidate("free", queued)]
    assert {best(candidates, prefix) for prefix in PREFIXES} == {chosen}


def test_a_replica_with_room_beats_a_full_one_whatever_else_speaks_for_that():
    candidates = [Candidate("full", 1, capacity=1), Candidate("lent", 0, lent=True, capacity=1)]
    assert {best(candidates, prefix) for prefix in PREFIXES} == {"lent"}


def test_a_failed_replica_is_the_last_resort():
    ranked = rank([Candidate("a", 0, failed=True), Candidate("b", 99, lent=True)], b"")
    assert [candidate.id for candidate in ranked] == ["b", "a"]
