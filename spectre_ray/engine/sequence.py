"""A run of tokens, and how much of it the KV cache holds."""

from dataclasses import dataclass, field

from spectre_ray.engine.plan import Pick, Row


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list[int]
    cache_salt: bytes
    computed: int = 0  # KV past this count is stale, so lowering it discards a rejected draft
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # of those offered to the prefix cache

    @property
    def pending(self) -> int:
        """Tokens to run before the next can be picked: 1 when decoding, more in prefill."""
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """Tokens whose KV may come from the prefix cache, which holds no logits."""
        return len(self.tokens) - 1

    def row(self, count: int, pick: Pick | None) -> Row:
        """The next `count` pending tokens. `pick` applies only if they are the last."""
        tokens = self.tokens[self.computed : self.computed + count]
        finishes = count == self.pending
        return Row(self.id, self.computed, tokens, list(self.blocks), pick if finishes else None)
