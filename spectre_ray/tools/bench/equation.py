"""The throughput equations of a round, fed with a fleet's own counters."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from spectre_ray.tools.bench.stats import ratio


class Totals(Struct, frozen=True):
    """A replica's cumulative counters over the rounds that speculated."""

    rounds: int = 0
    pass_s: float = 0.0
    rows: int = 0
    rollbacks: int = 0
    drafted_rows: int = 0
    accepted: int = 0
    draft_steps: int = 0
    draft_s: float = 0.0


class Replica(Struct, frozen=True):
    id: str | int
    model: str
    running: int = 0
    policy: str | None = None
    gamma: int | None = None
    verification: str | None = None
    device: str | None = None
    totals: Totals | None = None


class Costs(Struct, frozen=True):
    target_pass_s: float
    draft_step_s: float
    accepted_length: float
    rollback_ratio: float


class Rounds(Struct, frozen=True):
    """How an arm's rounds ran; the policy and γ are None where the replicas disagree."""

    policy: str | None
    gamma: int | None
    costs: Costs


class Equation(Rounds, frozen=True):
    predicted_tokens_per_s: float | None
    measured_over_predicted: float | None


def totals_between(before: Sequence[Replica], after: Sequence[Replica]) -> Totals | None:
    """What the replicas counted between two readings; None if one left or restarted."""
    start = {replica.id: replica.totals or Totals() for replica in before}
    if not start.keys() <= {replica.id for replica in after}:
        return None
    sums = structs.asdict(Totals())
    for replica in after:
        for name, value in structs.asdict(replica.totals or Totals()).items():
            growth = value - getattr(start.get(replica.id, Totals()), name)
            if growth < 0:
                return None
            sums[name] += growth
    return Totals(**sums)


def total(parts: Iterable[Totals | None]) -> Totals:
    columns = zip(*(structs.astuple(part) for part in parts if part), strict=True)
    return Totals(*map(sum, columns))


def costs_of(totals: Totals) -> Costs | None:
    if not (totals.rounds and totals.rows and totals.drafted_rows and totals.draft_steps):
        return None
    return Costs(
        target_pass_s=totals.pass_s / totals.rounds,
        draft_step_s=totals.draft_s / totals.draft_steps,
        accepted_length=1 + totals.accepted / totals.drafted_rows,
        rollback_ratio=totals.rollbacks / totals.rows,
    )


def predict(policy: str | None, gamma: int, costs: Costs) -> float | None:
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


def rounds_of(replicas: Sequence[Replica], totals: Totals) -> Rounds | None:
    setups = {(replica.policy, replica.gamma) for replica in replicas}
    policy, gamma = setups.pop() if len(setups) == 1 else (None, None)
    costs = costs_of(totals)
    return Rounds(policy, gamma, costs) if costs else None


def solve(rounds: Rounds, concurrency: int, measured: float | None) -> Equation:
    """Set the policy's prediction beside the measured decode speed, where one applies."""
    policy, gamma, costs = rounds.policy, rounds.gamma, rounds.costs
    predicted = predict(policy, gamma, costs) if gamma and concurrency == 1 else None
    return Equation(policy, gamma, costs, predicted, ratio(measured, predicted))
