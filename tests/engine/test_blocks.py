"""The block pool and its prefix cache."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import Slots
from spectre_ray.kernels.batch import BLOCK_TOKENS


class Sequence(NamedTuple):
    tokens: list[int]
    salt: bytes


def sequence(*fills, salt=b"", tail=1):
    """A full block of each of `fills`, then `tail` tokens more."""
    return Sequence([fill for fill in fills for _ in range(BLOCK_TOKENS)] + [0] * tail, salt)


class Pool(BlockPool):
    """With slots of its own. A new sequence takes the first that is free, as in an engine."""

    def __init__(self, size):
        self.slots = Slots(requests=0, window=8 * BLOCK_TOKENS)
        super().__init__(size, self.slots)

    def start(self, each):
        """Returns its slot, if it fits."""
        slot = int(self.slots.length.argmin())
        self.slots.occupy(slot, each.tokens, Sampling())
        return slot if self.admit(slot, each.salt, len(each.tokens) - 1) else None

    def run(self, slot, computed, settled):
        self.slots.computed[slot] = computed
        self.publish(np.array([slot]), np.array([settled]))

    def blocks(self, slot):
        return self.slots.blocks[slot, : self.slots.block_count[slot]].tolist()


def prefill(pool, each):
    pool.run(slot := pool.start(each), len(each.tokens), len(each.tokens))
    return slot


def cached_blocks(pool, each):
    hits = pool.slots.computed[slot := pool.start(each)] // BLOCK_TOKENS
    pool.release(slot)
    return hits


def test_a_shared_prefix_is_held_once_and_until_its_last_holder_leaves():
    pool = Pool(8)
    first, second = prefill(pool, sequence(1, 2)), prefill(pool, sequence(1, 2))
    assert pool.blocks(first)[:2] == pool.blocks(second)[:2]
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
    pool = Pool(8)
    pool.release(prefill(pool, sequence(1, 2)))

    assert cached_blocks(pool, later) == hits


@pytest.mark.parametrize(("computed", "settled"), [(65, 63), (63, 65)])
def test_a_block_is_cached_only_once_both_computed_and_settled(computed, settled):
    pool = Pool(8)
    pool.run(pool.start(sequence(1, 2)), computed, settled)

    assert cached_blocks(pool, sequence(1, 2)) == 1


def test_eviction_takes_the_oldest_prefix_from_its_end():
    pool = Pool(5)
    pool.release(prefill(pool, sequence(1, 2)))
    pool.release(prefill(pool, sequence(3, 4)))
    cached_blocks(pool, sequence(9))

    assert cached_blocks(pool, sequence(3, 4)) == 2
    assert cached_blocks(pool, sequence(1, 2)) == 1


def test_a_sequence_that_does_not_fit_holds_nothing():
    pool, long = Pool(3), sequence(1, 2, 3)
    pool.release(prefill(pool, sequence(1)))

    assert pool.start(long) is None
    assert pool.used == 0
    assert not np.any([pool.slots.length, pool.slots.computed, pool.slots.block_count])


ARRIVALS = st.tuples(st.lists(st.integers(1, 2), max_size=3), st.sampled_from([b"a", b"b"]))


@settings(max_examples=100)
@given(st.lists(ARRIVALS | st.integers(0, 5), min_size=10, max_size=50))
def test_no_history_leaks_a_block_or_serves_anothers_content(events):
    pool, live, content = Pool(8), {}, {}

    def prefix(each, index):
        return each.salt, each.tokens[: (index + 1) * BLOCK_TOKENS]

    for event in events:
        if isinstance(event, int):
            if live:
                pool.release(slot := list(live)[event % len(live)])
                del live[slot]
        elif (slot := pool.start(new := sequence(*event[0], salt=event[1]))) is not None:
            blocks = pool.blocks(slot)
            for index in range(pool.slots.computed[slot] // BLOCK_TOKENS, len(blocks)):
                content[blocks[index]] = prefix(new, index)
            pool.run(slot, len(new.tokens), len(new.tokens))
            live[slot] = new
        assert pool.used == len({block for slot in live for block in pool.blocks(slot)})
        for slot, each in live.items():
            assert all(content[b] == prefix(each, i) for i, b in enumerate(pool.blocks(slot)))

    for slot in live:
        pool.release(slot)
    assert sorted(pool.blocks(pool.start(sequence(*[7] * 8, tail=0)))) == list(range(8))
