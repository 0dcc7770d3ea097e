"""The policies by name, and the paper's rule for choosing between waiting and going on."""

from enum import StrEnum

MAX_GAMMA = 16
MAX_DRAFT = MAX_GAMMA - 1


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
