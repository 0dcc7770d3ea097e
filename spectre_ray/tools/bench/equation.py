"""The throughput equations of a round, fed with a fleet's own counters."""

from collections.abc import Sequence

from msgspec import Struct, structs

from spectre_ray.tools.measurement import ratio
from spectre_ray.tools.status import ReplicaStatus, RoundTotals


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
) -> RoundTotals | None:
    """What the replicas counted between two readings; None if one left or restarted."""
    start = {replica.id: replica.totals for replica in before}
    if not start.keys() <= {replica.id for replica in after}:
        return None
    sums = structs.asdict(RoundTotals())
    for replica in after:
        for name, value in structs.asdict(replica.totals).items():
            growth = value - getattr(start.get(replica.id, RoundTotals()), name)
            if growth < 0:
                return None
            sums[name] += growth
    return RoundTotals(**sums)


def costs_of(totals: RoundTotals) -> RoundCosts | None:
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


def rounds_of(replicas: Sequence[ReplicaStatus], totals: RoundTotals) -> Rounds | None:
    setups = {(replica.policy, replica.gamma) for replica in replicas}
    policy, gamma = setups.pop() if len(setups) == 1 else (None, None)
    costs = costs_of(totals)
    return Rounds(policy, gamma, costs) if costs else None


def solve(rounds: Rounds, concurrency: int, measured: float | None) -> Equation:
    """Set the policy's prediction beside the measured decode speed, where one applies."""
    policy, gamma, costs = rounds.policy, rounds.gamma, rounds.costs
    predicted = predict(policy, gamma, costs) if gamma and concurrency == 1 else None
    return Equation(policy, gamma, costs, predicted, ratio(measured, predicted))
