"""Who may draft for whom. Each check returns the reason against, or nothing."""

from spectre_ray.controller.policy import Policy
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load, Profile

_SPARE_UP_TO = 3
_GPU_BUSY = 0.8
_GPU_FULL = 0.98
_SAME_SIZE = 1.1


def cannot_borrow(target: Profile, overrides: Overrides) -> str | None:
    if overrides.is_paused(target.model):
        return "speculation is paused"
    if overrides.policy(target.model, target.borrowing.policy) is Policy.OFF:
        return "its policy is off"
    return None


def own_requests_limit(drafter: Profile, load: Load) -> float:
    """By default, where its own users would queue, or leave no arithmetic to spare."""
    return drafter.max_own_requests or min(
        load.batch_capacity, _SPARE_UP_TO * drafter.usual_requests
    )


def cannot_lend(drafter: Profile, load: Load, is_lent: bool, overrides: Overrides) -> str | None:
    if drafter.outside:
        return "is outside the fleet"
    if drafter.id in overrides.cordoned:
        return "is cordoned"
    # It is taken back above a limit, and offered again only well below it.
    limit = own_requests_limit(drafter, load)
    if drafter.max_own_requests:
        is_busy = load.requests > limit * (1 if is_lent else 0.5)
    else:
        is_busy = load.sustained_requests > limit * (1 if is_lent else 0.75)
    if is_busy:
        return "is busy with its own users"
    # Drafting shows in a GPU's figures too, so they can only speak against starting. And those
    # of a shared GPU may be the very target's that wants the drafts.
    if is_lent or drafter.gpu_share < 1:
        return None
    if (load.gpu_utilization or 0) - load.busy_share > _GPU_BUSY:  # with another process's work
        return "is on a busy GPU"
    if (load.gpu_memory or 0) > _GPU_FULL:
        return "is on a full GPU"
    return None


def cannot_pair(target: Profile, drafter: Profile) -> str | None:
    if target.permitted_drafters is not None and drafter.model not in target.permitted_drafters:
        return "is not among the models of its key"
    if drafter.is_emulated != target.is_emulated:
        kinds = ("emulated", "real") if drafter.is_emulated else ("real", "emulated")
        return "is {}, and so cannot draft for a model that is {}".format(*kinds)
    if not (
        drafter.shares_vocabulary_with(target) or (drafter.spells_bytes and target.spells_bytes)
    ):
        cause = "emulated models" if target.is_emulated else "tokens that do not spell bytes"
        return f"has another vocabulary, and {cause} cannot pair through text"
    # Rounding can make a model weigh less than one that it is far better than.
    is_larger = drafter.parameters > _SAME_SIZE * target.parameters
    is_smaller = drafter.weight_bytes < target.weight_bytes and not is_larger
    if target.drafters is None and not is_smaller:
        return "is not smaller"
    if target.drafters is not None and drafter.model not in target.drafters:
        return "is not in its speculation.drafters"
    if drafter.targets is not None and target.model not in drafter.targets:
        return "does not have it in drafting.targets"
    if drafter.protocol != target.protocol:
        return f"speaks channel version {drafter.protocol}, not {target.protocol}"
    return None
