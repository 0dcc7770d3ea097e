"""One pass as arrays: what a runner is told, and what it answers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from spectre_ray.engine.request import Score
from spectre_ray.engine.slots import Ints, Mask, Reals, Slots, Tokens, ranges
from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch

PROPOSAL_TOKENS = 32
"""How many of its best tokens a drafter chooses among under rejection sampling."""


class Proposals(NamedTuple):
    """The very distributions that draft tokens were drawn from: the `q` of rejection sampling."""

    tokens: Tokens  # [rows, positions, PROPOSAL_TOKENS]
    chances: Reals

    @classmethod
    def empty(cls, rows: int, positions: int) -> "Proposals":
        shape = rows, positions, PROPOSAL_TOKENS
        return cls(np.zeros(shape, np.int32), np.zeros(shape))

    @classmethod
    def certain(cls, tokens: Tokens) -> "Proposals":
        """For a table of drafts that were not drawn by chance."""
        proposals = cls.empty(*tokens.shape)
        proposals.tokens[..., 0], proposals.chances[..., 0] = tokens, 1
        return proposals

    def part(self, rows: Ints | slice, positions: slice = slice(None)) -> "Proposals":
        return Proposals(self.tokens[rows, positions], self.chances[rows, positions])

    def put(self, rows: Ints, others: "Proposals") -> None:
        width = others.tokens.shape[1]
        self.tokens[rows, :width], self.chances[rows, :width] = others


class Drafts(NamedTuple):
    """What to verify, by request slot: a drafter's tokens, and then any that were copied."""

    tokens: Tokens  # [slots, width]
    counts: Ints
    drafted: Ints  # how many are the drafter's
    proposals: Proposals | None = None  # for those, in rows that are not greedy


class Shape(NamedTuple):
    """What the cost of a pass depends on."""

    tokens: float
    context: float = 0  # tokens of KV that are read
    attention: float = 0  # pairs of a token and a token of its context


class Plan(NamedTuple):
    """A run of tokens from each of some slots. The arrays have an entry for each run."""

    slots: Ints
    starts: Ints  # tokens that are in the KV cache already
    counts: Ints  # the draft included
    picks: Ints  # positions to pick at: 1 and the draft's length, or 0 in mid-prompt
    drafted: Ints  # of the draft's tokens, those that a drafter made
    logits: Ints  # the last tokens that logits are wanted after: the picks, or all to score them
    steps: Ints  # a row's pick is fed back for this many passes in all; see `Runner.can_chain`
    masks: Mapping[int, list[bytes]] = {}  # what a row's grammar allows at each pick
    proposals: Proposals | None = None
    is_predicted: Mask | None = None  # whether a row's copied tokens are from its `prediction`
    int8: bool = False  # only drafts come of it, so it may run on the int8 copy
    with_confidence: bool = False

    @classmethod
    def of(cls, slots: Slots, rows: Ints, counts: Ints) -> "Plan":
        """The next `counts` tokens that lack KV, with a pick where they are the last."""
        starts = slots.computed[rows]
        picks = (starts + counts == slots.length[rows]).astype(np.int64)
        return cls(rows, starts, counts, picks, np.zeros_like(picks), picks, np.ones_like(picks))

    @property
    def draft_counts(self) -> Ints:
        return np.maximum(self.picks - 1, 0)

    @property
    def pick_starts(self) -> Ints:
        """The index in its sequence of the first token that each row picks."""
        return self.starts + self.counts - self.draft_counts

    @property
    def shape(self) -> Shape:
        ends = self.starts + self.counts
        return Shape(int(self.counts.sum()), int(ends.sum()), int(self.counts @ ends))

    def needs_host(self, slots: Slots) -> bool:
        """Between two steps: to advance a grammar, or to decide on a proposal's next token."""
        return bool(self.masks or slots.proposes[self.slots].any())

    def join(self, other: "Plan") -> "Plan":
        """Int8 rows ride in an exact pass, whose weights are being read anyway."""
        joined: dict[str, Any] = {
            name: np.concatenate([ours, theirs])
            for name, ours, theirs in zip(self._fields, self, other, strict=True)
            if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)
        }
        return self._replace(**joined, with_confidence=other.with_confidence)

    def batch(self, slots: Slots) -> Batch:
        """Its first pass, for the kernels."""
        rows, positions = self.slots.repeat(self.counts), ranges(self.starts, self.counts)
        block, offset = np.divmod(positions, BLOCK_TOKENS)
        bounds = np.zeros(len(self.slots) + 1, np.int64)
        self.counts.cumsum(out=bounds[1:])
        fields = (
            slots.tokens[rows, positions],
            positions,
            slots.blocks[rows, block] * BLOCK_TOKENS + offset,
            slots.adapter[rows],
            bounds,
            ranges(bounds[1:] - self.logits, self.logits),
            slots.blocks[self.slots, : slots.block_count[self.slots].max()],
        )
        return Batch(*(np.ascontiguousarray(field, np.int32) for field in fields))

    def advance(self, slots: Slots, picks: "Picks") -> Ints:
        """Adds the new tokens, and drops the KV of rejected drafts. Returns the rows' lengths."""
        slots.write_ahead(self.slots, picks.tokens)
        slots.length[self.slots] = length = slots.length[self.slots] + picks.counts
        slots.computed[self.slots] = np.where(picks.counts, length - 1, self.starts + self.counts)
        return length


class Picks(NamedTuple):
    """Each row's new tokens: the accepted drafts and the bonus, or one for each of its steps."""

    tokens: Tokens  # [rows, width]
    counts: Ints
    confidences: Reals | None = None  # as `tokens`, if the plan asks
    proposals: Proposals | None = None  # if any slot proposes
    scores: Mapping[int, list[Score]] = {}  # by row: of the prompt's tokens, then of `tokens`

    def split(self, count: int) -> tuple["Picks", "Picks"]:
        """Of a drafter's step: its own `count` rows, and its sessions'."""
        confidences = None if self.confidences is None else self.confidences[count:]
        proposals = self.proposals and self.proposals.part(slice(count, None))
        return (
            Picks(self.tokens[:count], self.counts[:count], scores=self.scores),
            Picks(self.tokens[count:], self.counts[count:], confidences, proposals),
        )


class Runner(Protocol):
    """A model on its device."""

    is_async: bool
    """Whether the host is free between `launch` and its finish."""

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        """Whether it can feed these rows' picks back with no wait, and so take `steps` above 1."""

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        """Starts the pass, and returns the call that finishes it."""
