"""Sums scores up over their seeds, and says which arm holds the latency target for the least."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from spectre_ray.tools.measurement import mean_interval, speed_up_interval
from spectre_ray.tools.report import percent, significant
from spectre_ray.tools.study.schema import WHOLE_FLEET
from spectre_ray.tools.study.scores import ResultRow


class Mean(NamedTuple):
    value: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, values: Sequence[float], most: float = float("inf")) -> "Mean":
        ends = mean_interval([(value, 1) for value in values])
        return cls(fmean(values), ends and (max(0.0, ends[0]), min(ends[1], most)))

    def spelt(self, as_share: bool = False) -> str:
        spell = percent if as_share else significant
        ends = f" ({' to '.join(map(spell, self.interval))})" if self.interval else ""
        return spell(self.value) + ends


class Unit(NamedTuple):
    """What arms are compared in."""

    field: str  # of a score
    name: str

    @classmethod
    def of(cls, scores: Sequence[ResultRow], has_prices: bool) -> "Unit":
        if has_prices and all(s.cost for s in scores if s.group == WHOLE_FLEET):
            return cls("cost", "cost")
        if any(score.gpu_hours for score in scores):
            return cls("gpu_hours", "GPU-hours")
        return cls("replica_hours", "replica-hours")


@dataclass(frozen=True)
class Standing:
    """One setting of one arm. It has a score for each group and seed."""

    title: str
    scores: list[ResultRow]
    unit: Unit
    target_share: float

    @property
    def arm(self) -> str:
        return self.scores[0].arm

    @property
    def fault(self) -> str | None:
        """Of a policy. The figures are then those of a fleet that was left as it was."""
        return next((s.policy_fault for s in self.scores if s.policy_fault), None)

    @property
    def holds(self) -> bool:
        return not self.fault and self.good().value >= self.target_share

    @property
    def may_differ(self) -> bool:
        """Whether other seeds might well reverse `holds`."""
        ends = self.good().interval
        return bool(ends and ends[0] < self.target_share <= ends[1])

    def good(self, group: str = WHOLE_FLEET) -> Mean:
        shares = [
            s.good_share for s in self.scores if s.group == group and s.good_share is not None
        ]
        return Mean.of(shares or [1.0], most=1)  # a group with no request has missed none

    def costs(self, group: str = WHOLE_FLEET) -> list[float]:
        return [getattr(score, self.unit.field) for score in self.scores if score.group == group]

    def cost(self, group: str = WHOLE_FLEET) -> Mean:
        return Mean.of(self.costs(group))

    def over(self, other: "Standing", group: str = WHOLE_FLEET) -> Mean | None:
        """Its cost over the other's. Seeds are paired, so one that is dear for both is no noise."""
        ours, theirs = self.costs(group), other.costs(group)
        if not sum(theirs):
            return None
        ends = speed_up_interval([(1, cost) for cost in ours], [(1, cost) for cost in theirs])
        return Mean(sum(ours) / sum(theirs), ends)


def best_of_each_arm(standings: Sequence[Standing]) -> list[Standing]:
    """The cheapest setting that holds the target, or else the nearest miss."""

    def merit(each: Standing) -> tuple[bool, float]:
        return each.holds, -each.cost().value if each.holds else each.good().value

    arms = dict.fromkeys(each.arm for each in standings)
    return [max((each for each in standings if each.arm == arm), key=merit) for arm in arms]


def verdict(best: Sequence[Standing]) -> Iterator[str]:
    """The first arm is the one on trial."""
    first, *others = best
    for each in best:
        if each.fault:
            yield f"{each.title} is not judged, since {each.fault}"
            continue
        if not each.holds:
            yield f"{each.title} misses the target, with {percent(each.good().value)} good."
        if each.may_differ:
            yield f"More seeds are needed to be sure whether {each.title} holds the target."
    if not (holding := [each for each in best if each.holds]):
        if not all(each.fault for each in best):
            yield "No arm holds the target, so their costs cannot be compared."
        return
    for other in others:
        if first.holds and other.holds and (ratio := first.over(other)):
            yield (
                f"{first.title} takes {ratio.spelt()} times the {first.unit.name} of "
                f"{other.title}: {_judged(ratio)}."
            )
    cheapest, *dearer = sorted(holding, key=lambda each: each.cost().value)
    if not dearer and others:
        yield f"Only {cheapest.title} holds the target."
    elif dearer and cheapest.cost().value < dearer[0].cost().value:
        yield f"Of the arms that hold the target, {cheapest.title} has the lowest mean."


def _judged(ratio: Mean) -> str:
    if ratio.interval is None:
        return "one seed cannot tell whether that is chance"
    low, high = ratio.interval
    return "it is cheaper" if high < 1 else "it is dearer" if low > 1 else "no difference is shown"
