"""A target whose passes another engine runs. It mirrors that engine's tokens, and drafts for it.

Such an engine verifies the same number of drafts for every row, as the paper's policies do. So
there is nothing for `auto` to choose, and it means `hybrid` here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import BatchState, Draft, Exchange, Round, RoundPlan
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.plan import Picks, Plan
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import COLUMNS, Ints, Slots, Tokens
from spectre_ray.speculation.base_target import BaseTarget
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.speculation.translation import Language


class Step(NamedTuple):
    """A pass that the engine has finished. The arrays have an entry for each of its rows."""

    slots: Ints  # in rising order
    tokens: Ints  # that it ran, drafts and padding included
    drafts: Ints  # likewise, those that it verified
    picks: Picks


class _Proposal(NamedTuple):
    """The first half of a round, which its pass completes."""

    state: BatchState
    choice: RoundPlan
    exchanges: list[Exchange]
    waited: bool
    ahead: dict[str, int]
    seconds: float


class OutsideTarget(BaseTarget):
    """While it `is_paired`, the engine calls `commit` and `propose` between every two passes."""

    def __init__(
        self,
        limits: Limits,
        vocab_size: int,
        language: Language | None,
        port: Port,
        settings: Borrowing,
        clock: Callable[[], float],
    ) -> None:
        self.slots = slots = Slots(limits.max_running_requests, limits.max_model_len)
        controller = Controller(settings.policy, settings.gamma, limits, on_cpu=False)
        super().__init__(slots, controller, port, settings, clock)
        self._vocab_size, self._own_language = vocab_size, language
        self._length = slots.length[: slots.requests]
        self._limit = np.zeros_like(self._length)
        self._drafted = np.zeros_like(self._length)  # of the tokens last proposed for each
        self._in_prefill = np.zeros(slots.requests, np.bool_)
        self._salts = [b""] * slots.requests
        self._proposal: _Proposal | None = None
        self._pass_began_at: float | None = None
        self._pass_ended_at = 0.0
        self.set_policy(settings.policy)

    @property
    def is_paired(self) -> bool:
        wants_drafts = self.controller.policy is not Policy.OFF and self.controller.gamma > 1
        return wants_drafts and bool(self.drafters)

    def set_width(self, width: int) -> None:
        """How many drafts the engine will verify for each row. At 0, drafters are left alone."""
        self.controller.gamma = 1 + width
        for drafter in () if width else self.drafters.values():
            drafter.close_all()

    def set_policy(self, policy: Policy) -> None:
        super().set_policy(Policy.HYBRID if policy is Policy.AUTO else policy)

    def set_leases(self, leases: Sequence[Lease]) -> None:
        if self.drafters.keys() != {lease.id for lease in leases}:
            self._proposal = self._pass_began_at = None
        super().set_leases(leases)

    def add(
        self, tokens: list[int], max_length: int, sampling: Sampling, cache_salt: bytes
    ) -> int | None:
        """Returns its slot, if one is free. The drafter reads it while the engine does."""
        if self._length[slot := int(self._length.argmin())]:
            return None
        if not self._length.any():
            self._proposal, self._pass_began_at = None, self._clock()
        self.slots.occupy(slot, tokens, sampling)
        self._limit[slot], self._salts[slot] = max_length, cache_salt
        self._drafted[slot], self._in_prefill[slot] = 0, True
        self._tend()
        return slot

    def remove(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.slots.vacate(slot)
            self._limit[slot] = 0
        self._tend()

    def catch_up(self, slot: int, tokens: Tokens) -> None:
        """Adds what a request gained in passes that were not committed here."""
        length = self._length[slot]
        self.slots.tokens[slot, length : length + len(tokens)] = tokens
        self._length[slot], self._drafted[slot] = length + len(tokens), 0
        self._proposal = self._pass_began_at = None

    def commit(self, step: Step) -> None:
        self._pass_ended_at, rows, picks = self._clock(), step.slots, step.picks
        proposal, self._proposal = self._proposal, None
        if self._pass_began_at is not None:
            self._last_pass_s = self._pass_ended_at - self._pass_began_at
            self._last = self._round_of(proposal, step)
        self.slots.write_ahead(rows, picks.tokens)
        self._length[rows] += picks.counts
        self._in_prefill[rows] = picks.counts == 0

    def propose(self, rows: Ints) -> Tokens:
        """Returns [rows, width] tokens to verify. Where drafts run out, the last token repeats."""
        room, width = self._room, self.controller.gamma - 1
        could_draft = np.zeros_like(self._in_prefill)
        could_draft[rows] = ~self._in_prefill[rows] & (room[rows] > 0)

        exchanges = self._collect()
        ready, rolled_back = self._ready(could_draft, exchanges)
        state = self._state(rows).with_rows(ready, rolled_back)
        choice = self.controller.plan(state)
        if waited := self._ask(choice, rolled_back, room):
            exchanges += self._collect()
        drafts = self._table(rows, width, [each.draft for each in exchanges if each.draft])
        ahead = self._look_ahead(choice, ready, room, rows, self._drafted[rows], self._pass_s)
        self.learn()
        self._tend()

        self._pass_began_at = now = self._clock()
        self._proposal = _Proposal(
            state, choice, exchanges, waited, ahead, now - self._pass_ended_at
        )
        return drafts

    def _table(self, rows: Ints, width: int, drafts: list[Draft]) -> Tokens:
        """Also writes the drafts into their slots, where a look-ahead finds them."""
        self._drafted[rows] = 0
        for draft in drafts:
            tokens = draft.tokens[:, :width]
            known = np.logical_and.accumulate(tokens < self._vocab_size, axis=1).sum(axis=1)
            self.slots.write_ahead(draft.rows, tokens)
            self._drafted[draft.rows] = np.minimum(draft.counts, known)
        offsets = np.minimum(COLUMNS[:width], self._drafted[rows, None] - 1)
        return self.slots.tokens[rows[:, None], self._length[rows, None] + offsets]

    def _round_of(self, proposal: _Proposal | None, step: Step) -> Round:
        """The engine chooses a pass's rows only after their drafts were proposed."""
        rows, pass_s = step.slots, self._last_pass_s
        state, choice, exchanges, waited, ahead, between_s = proposal or _Proposal(
            self._state(rows), RoundPlan(), [], False, {}, 0.0
        )
        drafted = np.minimum(self._drafted[rows], step.drafts)
        picks = (step.picks.counts > 0) * (1 + drafted)
        starts = np.maximum(self._length[rows] + step.drafts - step.tokens, 0)
        has_draft = np.zeros_like(self._in_prefill)
        has_draft[rows] = drafted > 0
        return Round(
            self._state(rows)._replace(
                tokens=int((step.tokens - step.drafts).sum()),
                ready=state.ready,
                rolled_back=state.rolled_back,
            ),
            choice,
            [each._replace(draft=each.draft and each.draft.part(has_draft)) for each in exchanges],
            {},
            Plan(rows, starts, step.tokens, picks, drafted, picks, np.ones_like(rows)),
            step.picks,
            waited=waited,
            ahead=ahead,
            pass_s=pass_s,
            round_s=pass_s + between_s,
            could_draft=bool(step.drafts.any()),
            is_disturbed=False,
            tripped=self._count_round(),
        )

    def _state(self, rows: Ints) -> BatchState:
        return BatchState(rows, int(self._length[rows].sum()), len(rows), draft_budget=0)

    def _tend(self) -> None:
        if self.is_paired:
            state = self._state(self._length.nonzero()[0])
            self._tend_sessions(state, self._room, self._in_prefill, int8=True)

    @property
    def _room(self) -> Ints:
        return self._limit - self._length - 1

    def _language(self) -> Language | None:
        return self._own_language

    def _cache_salt(self, row: int) -> bytes:
        return self._salts[row]

    def _cached_tokens(self, row: int) -> int:
        return 0
