"""Hands out KV blocks, and keeps finished ones as a prefix cache until their space is needed."""

import hashlib
from collections import OrderedDict

import numpy as np

from spectre_ray.engine.slots import Ints, Slots, blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS


class BlockPool:
    def __init__(self, size: int, slots: Slots) -> None:
        self.size = size
        self._slots = slots
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._hashed = np.zeros_like(slots.length)  # blocks that were offered to the cache
        self._last_hash = [b""] * len(slots.length)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        """Blocks that live sequences hold."""
        return self.size - self.free

    def admit(self, slot: int, cache_salt: bytes, reusable: int) -> bool:
        """Gives a new sequence its longest cached prefix, of at most `reusable` tokens, and room
        for the rest. If there is none, it vacates the slot."""
        slots = self._slots
        self._last_hash[slot] = hashlib.sha256(b"salt" + cache_salt).digest()
        for index in range(reusable // BLOCK_TOKENS):
            digest = self._next_hash(slot)
            if (block := self._block_of.get(digest)) is None:
                break
            self._evictable.pop(block, None)
            self._holders[block] += 1
            slots.blocks[slot, index], self._last_hash[slot] = block, digest
            slots.block_count[slot] = self._hashed[slot] = index + 1
        slots.computed[slot] = self._hashed[slot] * BLOCK_TOKENS
        if self.reserve(np.array([slot]), slots.length[slot : slot + 1]):
            self.release(slot)
            return False
        return True

    def reserve(self, rows: Ints, tokens: Ints) -> list[int]:
        """Makes room for that many tokens in each slot. Returns the slots that it had none for."""
        slots, refused = self._slots, []
        held, needed = slots.block_count[rows], blocks_for(tokens)
        short = (needed > held).nonzero()[0]
        growth = zip(
            rows[short].tolist(), held[short].tolist(), needed[short].tolist(), strict=True
        )
        for slot, have, need in growth:
            if need - have > self.free:
                refused.append(slot)
                continue
            for index in range(have, need):
                block = self._empty.pop() if self._empty else self._evict()
                slots.blocks[slot, index], self._holders[block] = block, 1
            slots.block_count[slot] = need
        return refused

    def publish(self, rows: Ints, settled: Ints) -> None:
        """Offers the cache the full blocks among each slot's first tokens, which never change."""
        full = np.minimum(settled, self._slots.computed[rows]) // BLOCK_TOKENS
        grown = full > self._hashed[rows]
        for slot, count in zip(rows[grown].tolist(), full[grown].tolist(), strict=True):
            for block in self._slots.blocks[slot, self._hashed[slot] : count].tolist():
                self._last_hash[slot] = digest = self._next_hash(slot)
                self._hashed[slot] += 1
                if digest not in self._block_of:
                    self._block_of[digest], self._hash_of[block] = block, digest

    def release(self, slot: int) -> None:
        """Frees its blocks, and the slot itself."""
        slots = self._slots
        blocks = slots.blocks[slot, : slots.block_count[slot]].tolist()
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        slots.block_count[slot] = self._hashed[slot] = 0
        slots.vacate(slot)

    def _next_hash(self, slot: int) -> bytes:
        """Names the first unhashed block by its salt and by every token up to its end."""
        start = self._hashed[slot] * BLOCK_TOKENS
        tokens = self._slots.tokens[slot, start : start + BLOCK_TOKENS]
        return hashlib.sha256(self._last_hash[slot] + tokens.tobytes()).digest()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
