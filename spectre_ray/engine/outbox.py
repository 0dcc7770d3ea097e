"""Turns committed tokens into outputs. Most of that can wait until the next pass has begun."""

import numpy as np

from spectre_ray.engine.generation import COPY, DRAFTER, PREDICTION, Generation
from spectre_ray.engine.plan import Picks, Plan
from spectre_ray.engine.request import Output
from spectre_ray.engine.slots import COLUMNS, Slots


class Outbox:
    def __init__(self, slots: Slots) -> None:
        self.outputs: list[Output] = []
        self._slots = slots
        self._last: tuple[Plan, Picks] | None = None  # not yet entered in the arrays below
        self._sources = np.zeros((slots.requests, slots.tokens.shape[1]), np.uint8)
        self._verified = np.zeros((slots.requests, 4), np.int64)  # as `flush` names them
        self._is_behind = np.zeros(slots.requests, np.bool_)
        self._due_at = np.zeros(slots.requests)

    def note(self, plan: Plan, picks: Picks) -> None:
        self._enter()
        self._last = plan, picks

    def flush_due(self, running: dict[int, Generation], now: float) -> None:
        self._enter()
        for slot in (self._is_behind & (self._due_at <= now)).nonzero()[0].tolist():
            request = running[slot].request
            self.flush(running[slot])
            self._due_at[slot] = 0 if request.has_stops else now + request.interval_s

    def flush(self, generation: Generation) -> None:
        """Has a running request take the tokens that its slot has gained."""
        self._enter()
        slot, usage = generation.slot, generation.usage
        if slot is None or not self._is_behind[slot]:
            return
        if not generation.finish_reason:
            rounds, drafted, copied, predicted = self._verified[slot].tolist()
            usage.rounds += rounds
            usage.drafted += drafted
            usage.copied += copied
            usage.predicted += predicted
            new = slot, slice(len(generation.tokens), self._slots.length[slot])
            tokens, sources = self._slots.tokens[new].tolist(), self._sources[new].tolist()
            self.outputs.append(generation.take(tokens, sources))
        self._verified[slot], self._is_behind[slot] = 0, False

    def retire(self, generation: Generation) -> None:
        """Leaves its slot clean for the next request."""
        self.flush(generation)
        self._due_at[generation.slot] = 0

    def _enter(self) -> None:
        if self._last is None:
            return
        (plan, picks), self._last = self._last, None
        rows, drafts, columns = plan.slots, plan.draft_counts, COLUMNS[: picks.tokens.shape[1]]
        self._is_behind[rows] |= picks.counts > 0
        is_accepted = columns < np.minimum(picks.counts - 1, drafts)[:, None]
        copied = drafts - plan.drafted
        predicted = copied * (plan.is_predicted is not None and plan.is_predicted)
        copy = np.where(predicted, PREDICTION, COPY)[:, None]
        sources = is_accepted * np.where(columns < plan.drafted[:, None], DRAFTER, copy)
        picking = plan.picks > 0
        self._sources[rows[picking, None], plan.pick_starts[picking, None] + columns] = sources[
            picking
        ]
        self._verified[rows] += np.array([drafts > 0, plan.drafted, copied, predicted]).T
