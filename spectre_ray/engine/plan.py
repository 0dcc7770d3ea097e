"""One pass as plain data: all that the runner is told, and all that it answers."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from spectre_ray.engine.request import Sampling, Score, Token


class Proposal(Struct, frozen=True, array_like=True):
    """The very distribution that a draft token was drawn from: the `q` of rejection sampling."""

    tokens: list[Token]
    probabilities: list[Annotated[float, Meta(ge=0, le=1)]]


class Draft(Struct, frozen=True, array_like=True):
    tokens: list[Token] = []
    proposals: list[Proposal] = []  # one for each token, or none under shared noise

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Draft":
        return Draft(self.tokens[part], self.proposals[part])


NO_DRAFT = Draft()


class Pick(Struct, frozen=True):
    """Asks for the token at `position` of the target's sequence, and more if `draft` holds."""

    sampling: Sampling
    position: int
    draft: Draft = NO_DRAFT
    propose: bool = False  # draw from a truncated distribution, and return it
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

    @property
    def draft(self) -> Draft:
        return self.pick.draft if self.pick else NO_DRAFT


class Outcome(Struct, frozen=True):
    tokens: list[int] = []  # the accepted drafts, then the bonus
    proposal: Proposal | None = None
    scores: list[Score] = []  # for the row's `following`, then for `tokens`


Plan: TypeAlias = list[Row]
