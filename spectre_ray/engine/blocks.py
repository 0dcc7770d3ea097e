"""Hands out KV blocks, and keeps finished ones as a prefix cache until their space is needed."""

import hashlib
from array import array
from collections import OrderedDict

from spectre_ray.engine.sequence import Sequence
from spectre_ray.kernels.batch import BLOCK_TOKENS


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        """Blocks that live sequences hold."""
        return self.size - len(self._empty) - len(self._evictable)

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence its longest cached prefix and room for the rest, or else nothing."""
        for _ in range(sequence.reusable // BLOCK_TOKENS):
            digest = _next_hash(sequence)
            if (block := self._block_of.get(digest)) is None:
                break
            self._evictable.pop(block, None)
            self._hold(sequence, block)
            sequence.block_hashes.append(digest)
            sequence.computed += BLOCK_TOKENS
        admitted = self.reserve(sequence, len(sequence.tokens))
        if not admitted:
            self.release(sequence)
        return admitted

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for `tokens` in all, if the pool has it."""
        needed = blocks_for(tokens) - len(sequence.blocks)
        if needed > self.size - self.used:
            return False
        for _ in range(needed):
            self._hold(sequence, self._empty.pop() if self._empty else self._evict())
        return True

    def publish(self, sequence: Sequence, settled: int) -> None:
        """Offers the cache the full blocks among the first `settled` tokens, which never change."""
        while len(sequence.block_hashes) < min(settled, sequence.computed) // BLOCK_TOKENS:
            block, digest = sequence.blocks[len(sequence.block_hashes)], _next_hash(sequence)
            sequence.block_hashes.append(digest)
            if digest not in self._block_of:
                self._block_of[digest], self._hash_of[block] = block, digest

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix outlives its continuations
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        sequence.blocks, sequence.block_hashes, sequence.computed = [], [], 0

    def _hold(self, sequence: Sequence, block: int) -> None:
        self._holders[block] += 1
        sequence.blocks.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block


def _next_hash(sequence: Sequence) -> bytes:
    """Names the first unhashed block by its salt and by every token up to its end."""
    hashes = sequence.block_hashes
    parent = hashes[-1] if hashes else hashlib.sha256(b"salt" + sequence.cache_salt).digest()
    start = len(hashes) * BLOCK_TOKENS
    tokens = array("i", sequence.tokens[start : start + BLOCK_TOKENS])
    return hashlib.sha256(parent + tokens.tobytes()).digest()
