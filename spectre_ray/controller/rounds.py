"""What the controller is told about a round, and what it answers."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from spectre_ray.channel.messages import Cutoff
from spectre_ray.controller.acceptance import CopiedFrom
from spectre_ray.controller.policy import Mode
from spectre_ray.engine.plan import Picks, Plan, Proposals
from spectre_ray.engine.slots import Grades, Ints, Mask, Reals, Tokens


class BatchState(NamedTuple):
    """As a round begins."""

    rows: Ints  # the slots of the running requests
    context: int  # their tokens, in all
    tokens: int  # in the pass, before any draft
    draft_budget: int
    ready: Mapping[str, int] = {}  # the decoding rows that each drafter could be asked about
    rolled_back: int = 0  # those of them that have no draft yet

    @property
    def ready_rows(self) -> int:
        return sum(self.ready.values())

    def with_rows(self, ready: Mapping[str, Mask], rolled_back: Mapping[str, Mask]) -> "BatchState":
        return self._replace(
            ready={key: int(np.count_nonzero(rows)) for key, rows in ready.items()},
            rolled_back=int(sum(map(np.count_nonzero, rolled_back.values()))),
        )


class Drafting(NamedTuple):
    """What to ask of one drafter."""

    wait: int = 0  # draft tokens to wait for, for each rolled-back row
    ahead: int = 0  # tokens to have made during the pass, the guess at the bonus among them
    cutoff: Cutoff | None = None  # for those that are waited for
    speed_up: float = 1.0  # that this is expected to give
    is_probe: bool = False  # so that one row will do
    pass_tokens: int = 0  # that a pass is expected to have
    step_s: float = 0.0  # of the look-ahead, if it is to be cut to fit each pass
    lead_s: float = 0.0  # the ask's own time, less any by which the reply is meant to be late

    def ahead_in(self, pass_s: float) -> int:
        """A small batch's passes differ widely, by whether its last drafts held."""
        fits = int((pass_s - self.lead_s) / self.step_s) if self.step_s else self.ahead
        return min(self.ahead, max(fits, 2))


class RoundPlan(NamedTuple):
    drafting: Mapping[str, Drafting] = {}  # by lease id
    prices: Reals | None = None
    """In tokens, of each further place in the pass. With none, every draft is verified."""
    copies: bool = False  # whether to draft by copying too
    mode: Mode | None = None  # if the policy names one

    @property
    def is_graded(self) -> bool:
        """Whether drafts are weighed by their drafter's confidence."""
        return self.prices is not None


class Prefills(NamedTuple):
    """For some requests that a drafter has not read, or has fallen far behind on."""

    room: Ints  # for more of the answer
    unseen: Ints  # the tokens that it would have to run
    compressed: Ints  # likewise, if it were given only the context's two ends
    token_s: float | None  # what it takes for each
    is_under_way: bool  # another prefill
    has_rows: bool  # to draft for


class Draft(NamedTuple):
    """From one source, for some rows."""

    rows: Ints
    tokens: Tokens  # [rows, width]
    counts: Ints
    grades: Grades  # as `tokens`
    proposals: Proposals | None = None

    def part(self, slots: Mask) -> "Draft":
        kept = slots[self.rows].nonzero()[0]
        columns = self.rows[kept], self.tokens[kept], self.counts[kept], self.grades[kept]
        return Draft(*columns, self.proposals and self.proposals.part(kept))


Copy: TypeAlias = Mapping[CopiedFrom, Draft]
"""All that could be copied in a round. No row is in two of its drafts."""


class Guesses(NamedTuple):
    """A look-ahead's guesses at the bonus."""

    rows: Ints
    grades: Grades
    were_right: Mask


class Exchange(NamedTuple):
    """An ask, and what came of it. With no `steps`, its deadline passed."""

    lease_id: str
    waited_s: float  # by the round
    elapsed_s: float  # from the ask until the reply, as far as that is known
    steps: int = 0
    tokens: int = 0  # that the drafter ran
    busy_s: float = 0.0
    draft: Draft | None = None  # what continues the committed tokens
    guesses: Guesses | None = None


class Round(NamedTuple):
    """All that happened in one."""

    state: BatchState
    choice: RoundPlan
    exchanges: list[Exchange]  # last round's look-aheads, and then what was waited for
    copy: Copy
    plan: Plan
    picks: Picks
    waited: bool  # for a rolled-back row
    ahead: Mapping[str, int]  # rows that each drafter looked ahead for
    pass_s: float
    round_s: float
    could_draft: bool  # some row was decoding and allowed speculation
    is_disturbed: bool  # by a drafter's prefill
    tripped: Collection[str] = ()  # the leases whose breaker was open
    gap_s: float = 0.0  # since the last round, unless the engine was idle: commands and outputs

    @property
    def is_pure_decoding(self) -> bool:
        return self.state.tokens == len(self.state.rows)

    def verified(self, draft: Draft) -> tuple[int, int, int]:
        """Of a drafter's draft: the rows with any verified, those tokens, and the accepted."""
        places = self.plan.slots.searchsorted(draft.rows)
        drafted = self.plan.drafted[places]
        accepted = np.minimum(self.picks.counts[places] - 1, drafted)
        return int(np.count_nonzero(drafted)), int(drafted.sum()), int(accepted.sum())
