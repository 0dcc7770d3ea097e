"""Shares a drafter's steps between its targets and its own users."""

import math
from collections.abc import Collection
from enum import IntEnum

from spectre_ray.controller.cost import STEP_NOISE, CostCurve
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.plan import Plan, Shape
from spectre_ray.engine.slots import MAX_SESSIONS
from spectre_ray.speculation.settings import Lending

_MEMORY_S = 4.0
_GRACE_S = 0.25  # so that one slow step is no strain
_CONTEXT_SHARE = 5e-5  # a small model has far more KV for its weights than a large one
_RIDER_SHARE = 0.1  # of a step, that one own request's context may add to every draft step


class Work(IntEnum):
    """In order of priority. Own decodes are not here, because they ride with the others."""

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
        self._token_s = RunningMean(memory=8)
        self.last_step_s = 0.0

    @property
    def most_steps(self) -> int:
        """To run back to back, with no token going out between them."""
        return max(1, int(self.max_step_s / max(self.last_step_s, 1e-6)))

    def observe(self, tokens: float, step_s: float, is_draft: bool) -> None:
        if is_draft or not self.last_step_s:  # the first chain needs a bound too
            self.last_step_s = step_s
        if tokens >= self._free_tokens:
            self._token_s.add(step_s / tokens)

    def spare_tokens(self, own_decodes: int, waited_s: float = 0.0) -> int:
        """What may join the own decodes in a step. Never nothing, so that all work moves."""
        token_s = self._token_s.value
        affordable = int((self.max_step_s - waited_s) / token_s) if token_s else 0
        return max(self._free_tokens, affordable - own_decodes)


class Allowance:
    """Finds how many sessions leave a drafter's own users within their time per token."""

    def __init__(self, free_tokens: int, effort: Effort) -> None:
        self.sessions = float(MAX_SESSIONS)
        self.longest_rider = math.inf  # in tokens
        self._cost, self._effort = CostCurve(STEP_NOISE, free_tokens, _CONTEXT_SHARE), effort
        self._taken_s = self._allowed_s = 0.0

    @property
    def strain(self) -> float:
        """Their time per token lately, over what they are allowed."""
        return self._taken_s / (self._allowed_s + _GRACE_S)

    def observe(self, plan: Plan, own: Plan, seconds: float, settings: Lending) -> None:
        """Of a step or a chain, of which `own` was a part."""
        cost, steps = self._cost, int(plan.steps.max())
        tokens, context = plan.counts + plan.steps - 1, (plan.starts + plan.counts) @ plan.steps
        cost.observe(Shape(int(tokens.sum()) / steps, int(context) / steps), seconds / steps)
        alone_s, lone_s = cost.seconds(Shape(*own.shape[:2])), cost.seconds(Shape(1))
        own_steps = int(own.steps.min())
        self._taken_s += seconds
        self._allowed_s += own_steps * settings.allowed_token_s(alone_s)
        self._effort.add(own_steps * alone_s, own_steps * (alone_s - lone_s), own_steps, lone_s)
        self._effort.add_prompts(own, alone_s - lone_s)
        context_s = max(cost.seconds(Shape(1, 1)) - lone_s, 1e-12)
        self.longest_rider = _RIDER_SHARE * seconds / steps / context_s

    def charge(self, seconds: float) -> None:
        """For steps that own decodes sat out."""
        self._taken_s += seconds

    def review(self, sessions: int, elapsed_s: float) -> None:
        """It moves slowly both ways, so that a burst costs a target a few rows and not all."""
        kept = math.exp(-elapsed_s / _MEMORY_S)
        self._taken_s, self._allowed_s = kept * self._taken_s, kept * self._allowed_s
        if (excess := self.strain - 1) > 0:
            self.sessions = min(self.sessions, sessions) * math.exp(-min(excess, 0.5) * elapsed_s)
        elif excess < -0.1:
            self.sessions = min(self.sessions + (1 + self.sessions / 8) * elapsed_s, MAX_SESSIONS)
