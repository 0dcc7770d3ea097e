"""The paper's controller: decides each round whether to wait for drafts or go straight on."""

from enum import StrEnum

from spectre_ray.controller.estimate import Estimate

MAX_GAMMA = 16


class Policy(StrEnum):
    OFF = "off"
    ORDINARY = "ordinary"
    PARALLEL = "parallel"
    HYBRID = "hybrid"
    AUTO = "auto"


class Mode(StrEnum):
    ORDINARY = "ordinary"  # wait until every row has a draft
    PARALLEL = "parallel"  # go straight on, with rolled-back rows bare
    OFF = "off"  # leave the drafter alone


def rollback_threshold(gamma: float, pass_s: float, draft_step_s: float, length: float) -> float:
    """r*: the share of rolled-back rows at which waiting and going on are equally fast.

    It solves L / (T_T + (γ−1)·T_D) = (r + (1−r)·L) / T_T for r. At 1, waiting never pays.
    """
    if length <= 1:
        return 1.0
    drafting_s = (gamma - 1) * draft_step_s
    return min(1.0, drafting_s * length / ((pass_s + drafting_s) * (length - 1)))


class Controller:
    def __init__(self, policy: Policy, gamma: int) -> None:
        self.adopt(policy)
        self.gamma = gamma
        self.off_reason: str | None = None  # for the last time that the mode was off
        self.pass_s = Estimate(memory=16)  # T_T
        self.draft_step_s = Estimate(memory=16)  # T_D
        self.accepted_length = Estimate(memory=64)  # L
        self.draft_length = Estimate(memory=64)  # γ−1, as it turns out
        self.rollback_ratio = Estimate(memory=32)  # r

    def adopt(self, policy: Policy) -> None:
        self.policy = policy
        self.mode = Mode.PARALLEL if policy is Policy.PARALLEL else Mode.ORDINARY

    @property
    def r_star(self) -> float | None:
        """`auto` has no use for it and no fixed γ, so there it is for the drafts that it chose."""
        pass_s, step_s, length = (
            self.pass_s.value,
            self.draft_step_s.value,
            self.accepted_length.value,
        )
        if not (pass_s and step_s and length):
            return None
        gamma = 1 + (self.draft_length.value or 0) if self.policy is Policy.AUTO else self.gamma
        return rollback_threshold(gamma, pass_s, step_s, length)

    @property
    def drafting_is_critical(self) -> bool:
        """Whether a look-ahead is too slow to hide behind a pass."""
        pass_s, step_s = self.pass_s.value, self.draft_step_s.value
        return bool(pass_s and step_s and self.gamma * step_s > pass_s)

    def decide(self, rollback_ratio: float) -> Mode:
        self.rollback_ratio.add(rollback_ratio)
        if self.policy is Policy.HYBRID:
            # Until r* is known, wait: drafted rows are what it is estimated from.
            goes_on = rollback_ratio <= (self.r_star or 0.0)
        else:
            goes_on = self.policy is Policy.PARALLEL
        self.mode = Mode.PARALLEL if goes_on else Mode.ORDINARY
        return self.mode
