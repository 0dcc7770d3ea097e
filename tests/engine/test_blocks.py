"""The block pool and its prefix cache."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spectre_ray.engine.sequence import Sequence

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.kernels.batch import BLOCK_TOKENS


def sequence(*fills, salt=b"", tail=1):
    """A full block of each of `fills`, then `tail` tokens more."""
    return Sequence("s", [fill for fill in fills for _ in range(BLOCK_TOKENS)] + [0] * tail, salt)


def prefill(pool, each):
    assert pool.admit(each)
    each.computed = len(each.tokens)
    pool.publish(each, len(each.tokens))
    return each


def cached_blocks(pool, each):
    assert pool.admit(each)
    hits = each.computed // BLOCK_TOKENS
    pool.release(each)
    return hits


def test_a_shared_prefix_is_held_once_and_until_its_last_holder_leaves():
    pool = BlockPool(8)
    first, second = prefill(pool, sequence(1, 2)), prefill(pool, sequence(1, 2))
    assert first.blocks[:2] == second.blocks[:2]
    assert pool.used == 4

    pool.release(first)
    assert pool.used == 3


@pytest.mark.parametrize(
    ("later", "hits"),
    [
        pytest.param(sequence(1, 2, 3), 2, id="longer"),
        pytest.param(sequence(1, 3), 1, id="diverging"),
        pytest.param(sequence(2, 1), 0, id="same blocks elsewhere"),
        pytest.param(sequence(1, 2, salt=b"other"), 0, id="another salt"),
        pytest.param(sequence(1, 2, tail=0), 1, id="the last token must run"),
    ],
)
def test_only_the_same_prefix_under_the_same_salt_hits(later, hits):
    pool = BlockPool(8)
    pool.release(prefill(pool, sequence(1, 2)))

    assert cached_blocks(pool, later) == hits


@pytest.mark.parametrize(("computed", "settled"), [(65, 63), (63, 65)])
def test_a_block_is_cached_only_once_both_computed_and_settled(computed, settled):
    pool, each = BlockPool(8), sequence(1, 2)
    pool.admit(each)
    each.computed = computed
    pool.publish(each, settled)

    assert cached_blocks(pool, sequence(1, 2)) == 1


def test_eviction_takes_the_oldest_prefix_from_its_end():
    pool = BlockPool(5)
    pool.release(prefill(pool, sequence(1, 2)))
    pool.release(prefill(pool, sequence(3, 4)))
    cached_blocks(pool, sequence(9))

    assert cached_blocks(pool, sequence(3, 4)) == 2
    assert cached_blocks(pool, sequence(1, 2)) == 1


def test_a_sequence_that_does_not_fit_holds_nothing():
    pool, long = BlockPool(3), sequence(1, 2, 3)
    pool.release(prefill(pool, sequence(1)))

    assert not pool.admit(long)
    assert (pool.used, long.blocks, long.computed) == (0, [], 0)


ARRIVALS = st.tuples(st.lists(st.integers(1, 2), max_size=3), st.sampled_from([b"a", b"b"]))


@settings(max_examples=200)
@given(st.lists(ARRIVALS | st.integers(0, 5), min_size=10, max_size=50))
def test_no_history_leaks_a_block_or_serves_anothers_content(events):
    pool, live, content = BlockPool(8), [], {}

    def prefix(each, index):
        return each.cache_salt, each.tokens[: (index + 1) * BLOCK_TOKENS]

    for event in events:
        if isinstance(event, int):
            if live:
                pool.release(live.pop(event % len(live)))
        elif pool.admit(new := sequence(*event[0], salt=event[1])):
            for index in range(new.computed // BLOCK_TOKENS, len(new.blocks)):
                content[new.blocks[index]] = prefix(new, index)
            new.computed = len(new.tokens)
            pool.publish(new, new.computed)
            live.append(new)
        assert pool.used == len({block for each in live for block in each.blocks})
        for each in live:
            assert all(content[block] == prefix(each, i) for i, block in enumerate(each.blocks))

    for each in live:
        pool.release(each)
    whole = sequence(*[7] * 8, tail=0)
    assert pool.admit(whole)
    assert sorted(whole.blocks) == list(range(8))
