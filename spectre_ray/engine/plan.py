"""One pass as plain data: all that the runner is told, and all that it answers."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from spectre_ray.engine.request import Sampling, Score, Token

Chance = Annotated[float, Meta(ge=0, le=1)]


class Proposal(Struct, frozen=True, array_like=True):
    """The very distribution that a draft token was drawn from: the `q` of rejection sampling."""

    tokens: list[Token]
    probabilities: list[Chance]


class Draft(Struct, frozen=True, array_like=True):
    """A drafter's tokens, then any that were copied from the request's own text."""

    tokens: list[Token] = []
    proposals: list[Proposal] = []  # one for each of the drafter's, or none under shared noise
    confidences: list[Chance] = []  # likewise, if they were asked for
    copied: int = 0

    @property
    def drafted(self) -> int:
        return len(self.tokens) - self.copied

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Draft":
        tokens = self.tokens[part]
        copied = len(tokens) - len(range(self.drafted)[part])
        return Draft(tokens, self.proposals[part], self.confidences[part], copied)


NO_DRAFT = Draft()


class Pick(Struct, frozen=True):
    """Asks for the token at `position` of the target's sequence, and more if `draft` holds."""

    sampling: Sampling
    position: int
    draft: Draft = NO_DRAFT
    propose: bool = False  # draw from a truncated distribution, and return it
    with_confidence: bool = False
    history: list[int] = []  # the tokens before, if a penalty needs them
    masks: list[bytes] = []  # what a grammar allows at each position


class Row(Struct, frozen=True):
    sequence: str
    start: int  # tokens already in the KV cache
    tokens: list[int]
    blocks: list[int]
    pick: Pick | None  # none for a chunk that does not finish its prompt
    logprobs: int | None = None  # alternatives to report, if scores are wanted
    following: list[int] = []  # the prompt token after each of `tokens`, to be scored
    int8: bool = False  # it may run on the int8 copy, since only drafts come of it

    @property
    def draft(self) -> Draft:
        return self.pick.draft if self.pick else NO_DRAFT

    @property
    def wanted_logits(self) -> list[int]:
        """Which of its tokens need the logits after them: to score a prompt, then to pick."""
        picking = (
            range(len(self.tokens) - 1, len(self.tokens) + len(self.draft)) if self.pick else ()
        )
        return [*range(len(self.following)), *picking]


class Outcome(Struct, frozen=True):
    tokens: list[int] = []  # the accepted drafts, then the bonus
    proposal: Proposal | None = None
    scores: list[Score] = []  # for the row's `following`, then for `tokens`
    confidence: float | None = None


Plan: TypeAlias = list[Row]
