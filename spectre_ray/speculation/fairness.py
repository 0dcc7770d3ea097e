"""Shares a drafter's steps between its targets and its own users."""

from collections.abc import Collection
from enum import IntEnum

from spectre_ray.controller.estimate import Estimate


class Work(IntEnum):
    """In order of priority. Own decodes are not here, because they ride in every step."""

    DRAFT = 0
    SESSION_PREFILL = 1
    OWN_PREFILL = 2


class Valve:
    """Priority goes first, but no work is passed over more than `steps` (K) times in a row."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._passed_over = dict.fromkeys(Work, 0)

    def choose(self, waiting: Collection[Work]) -> Work | None:
        overdue = [work for work in waiting if self._passed_over[work] >= self.steps]
        chosen = max(overdue) if overdue else min(waiting, default=None)
        self._passed_over = {
            work: count + 1 if work in waiting and work is not chosen else 0
            for work, count in self._passed_over.items()
        }
        return chosen


class StepBudget:
    """Turns a bound on a step's time into one on its tokens, by what tokens have cost."""

    def __init__(self, max_step_s: float, free_tokens: int) -> None:
        """A step of `free_tokens` is bound by reading the weights: a smaller one is no faster."""
        self._free_tokens = free_tokens
        self.max_step_s = max_step_s
        self._token_s = Estimate(memory=8)
        self._last_step_s = 0.0

    @property
    def most_steps(self) -> int:
        """To run back to back, with no token going out between them."""
        return max(1, int(self.max_step_s / max(self._last_step_s, 1e-6)))

    def observe(self, tokens: float, step_s: float, is_draft: bool) -> None:
        if is_draft or not self._last_step_s:  # the first chain needs a bound too
            self._last_step_s = step_s
        if tokens >= self._free_tokens:
            self._token_s.add(step_s / tokens)

    def spare_tokens(self, own_decodes: int) -> int:
        """What may join the own decodes in a step. Never nothing, so that all work moves."""
        affordable = int(self.max_step_s / self._token_s.value) if self._token_s.value else 0
        return max(self._free_tokens, affordable - own_decodes)
