"""The throughput equations of a round, fed with a fleet's own counters."""

from collections.abc import Sequence
from operator import sub

from msgspec import Struct, structs

from spectre_ray.speculation.ledger import Totals
from spectre_ray.tools.measurement import ratio, summed
from spectre_ray.tools.status import ReplicaStatus


class RoundCosts(Struct, frozen=True):
    target_pass_s: float
    draft_step_s: float
    accepted_length: float
    rollback_ratio: float


class Rounds(Struct, frozen=True):
    """How an arm's rounds ran; the policy and γ are None where the replicas disagree."""

    policy: str | None
    gamma: int | None
    costs: RoundCosts


class Equation(Rounds, frozen=True):
    predicted_tokens_per_s: float | None
    measured_over_predicted: float | None


def totals_between(
    before: Sequence[ReplicaStatus], after: Sequence[ReplicaStatus]
) -> Totals | None:
    """What the replicas counted between two readings; None if one left or restarted."""
    start, growths = {replica.id: replica.totals for replica in before}, []
    for replica in after:
        then = structs.astuple(start.pop(replica.id, Totals()))
        growths.append(Totals(*map(sub, structs.astuple(replica.totals), then)))
    has_fallen = any(min(structs.astuple(growth)) < 0 for growth in growths)
    return None if start or has_fallen else summed(Totals, growths)


def costs_of(totals: Totals) -> RoundCosts | None:
    if not (totals.rounds and totals.rows and totals.drafted_rows and totals.draft_steps):
        return None
    return RoundCosts(
        target_pass_s=totals.pass_s / totals.rounds,
        draft_step_s=totals.draft_s / totals.draft_steps,
        accepted_length=1 + totals.accepted / totals.drafted_rows,
        rollback_ratio=totals.rollbacks / totals.rows,
    )


def predict(policy: str | None, gamma: int, costs: RoundCosts) -> float | None:
    """Tokens per second at batch 1; None for a policy with no closed form."""
    length, r = costs.accepted_length, costs.rollback_ratio
    drafting_s = (gamma - 1) * costs.draft_step_s
    match policy:
        case "ordinary":
            return ratio(length, costs.target_pass_s + drafting_s)
        case "parallel":
            return ratio(r + (1 - r) * length, costs.target_pass_s)
        case "hybrid":
            return ratio(length, costs.target_pass_s + r * drafting_s)
        case _:
            return None


def rounds_of(replicas: Sequence[ReplicaStatus], totals: Totals) -> Rounds | None:
    setups = {(replica.policy, replica.gamma) for replica in replicas}
    policy, gamma = setups.pop() if len(setups) == 1 else (None, None)
    costs = costs_of(totals)
    return Rounds(policy, gamma, costs) if costs else None


def solve(rounds: Rounds, concurrency: int, measured: float | None) -> Equation:
    """Set the policy's prediction beside the measured decode speed, where one applies."""
    policy, gamma, costs = rounds.policy, rounds.gamma, rounds.costs
    predicted = predict(policy, gamma, costs) if gamma and concurrency == 1 else None
    return Equation(policy, gamma, costs, predicted, ratio(measured, predicted))
