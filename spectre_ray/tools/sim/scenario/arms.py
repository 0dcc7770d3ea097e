"""Runs a fleet without speculation, with dedicated drafters and with lending, on one traffic."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from spectre_ray.config.schema import ScalingConfig
from spectre_ray.controller.policy import Policy
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.reports import usual_requests
from spectre_ray.terminal import announce
from spectre_ray.tools.measurement import ratio
from spectre_ray.tools.report import Table, fixed, percent, significant, tabulate
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.fleet.run import FleetSpec, simulate_fleet
from spectre_ray.tools.sim.scenario.schema import ArmName
from spectre_ray.tools.sim.workload import Workload
from spectre_ray.tools.traffic.figures import ScoredRun, ServiceLevel

_TITLES: dict[ArmName, str] = {
    "none": "No speculation",
    "dedicated": "Dedicated drafters",
    "lending": "Lending",
}
_MOST_CAPACITY = 4.0  # the search runs from its inverse up to it
_HALVINGS = 6


@dataclass(frozen=True)
class ArmRun(ScoredRun):
    arm: ArmName
    capacity: float  # of the heads, over the scenario's


class Arms:
    def __init__(self, fleet: FleetSpec, workload: Workload) -> None:
        self._fleet, self.workload = fleet, workload
        self.drafters = _dedicated_drafters(fleet.models)
        """By head: a model that speculates, and that some other could draft for."""
        self._heads = [model for model in fleet.models if model.name in self.drafters]

    def run(self, arm: ArmName, factor: float = 1.0) -> ArmRun:
        """With the heads' replicas multiplied by `factor`, as nearly as whole ones can be."""
        capacity = _capacity(self._heads, factor)
        announce(_TITLES[arm] + f", heads × {capacity:.2f}" * (factor != 1))
        models = [self._in_arm(model, arm, factor) for model in self._fleet.models]
        drawn = self.workload.draw(_TITLES[arm], self.workload.traffic.seed)
        run = simulate_fleet(self._fleet._replace(models=models), *drawn)
        return ArmRun(f"{_TITLES[arm]} (simulated)", run, arm, capacity)

    def run_all(self, arms: Iterable[ArmName]) -> list[ArmRun]:
        """Each is charged until the slowest has given its last answer."""
        results = list(map(self.run, arms))
        elapsed_s = max(result.run.elapsed_s for result in results)
        return [replace(r, run=structs.replace(r.run, elapsed_s=elapsed_s)) for r in results]

    def hold(self, first: ArmRun) -> ArmRun:
        """From an arm's run: the cheapest that holds the latency target, or the nearest miss."""
        # A run has a record of every request, so of all but the best only the verdict is kept.
        best, verdicts = first, {self._sizes(1.0): first.figures.held}

        def holds(factor: float) -> bool:
            nonlocal best
            if (sizes := self._sizes(factor)) not in verdicts:
                result = self.run(first.arm, factor)
                best, verdicts[sizes] = max(best, result, key=_merit), result.figures.held
            return verdicts[sizes]

        low, high = (1 / _MOST_CAPACITY, 1.0) if first.figures.held else (1.0, _MOST_CAPACITY)
        for _ in range(_HALVINGS - 1):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if holds(middle) else (middle, high)
        if not best.figures.held:
            holds(_MOST_CAPACITY)
        return best

    def _in_arm(self, model: ModelSpec, arm: ArmName, factor: float) -> ModelSpec:
        if drafter := self.drafters.get(model.name):
            own = drafter if arm == "dedicated" else None
            model = replace(model, replicas=_resized(model, factor), own_drafter=own)
        if arm == "none":
            borrowing = replace(model.profile.borrowing, policy=Policy.OFF)
            model = replace(model, profile=structs.replace(model.profile, borrowing=borrowing))
        return model

    def _sizes(self, factor: float) -> tuple[object, ...]:
        return tuple(_resized(head, factor) for head in self._heads)


def hold_table(results: Sequence[ArmRun], heads: Collection[str]) -> Table:
    def good_of_heads(result: ArmRun) -> str:
        run = result.run
        requests = [request for request in run.requests if request.model in heads]
        return percent(ServiceLevel(requests, run.settings.target, run.duration_s).good_share)

    def head_replicas(result: ArmRun) -> str:
        seconds = sum(result.figures.replica_seconds_by_model.get(head, 0) for head in heads)
        return significant(seconds / result.run.elapsed_s)

    def awake_hours(result: ArmRun) -> float:
        return (result.economics.device_hours or 0) - (result.economics.idle_hours or 0)

    first = results[0]
    hours = "GPU-hours" if first.economics.on_gpus else "Device-hours"
    base = awake_hours(first) if first.figures.held else None
    columns: dict[str, Callable[[ArmRun], str]] = {
        "": lambda r: _TITLES[r.arm],
        "Held": lambda r: "yes" if r.figures.held else "no",
        "Good": lambda r: percent(r.figures.fleet.good_share),
        "Of heads": good_of_heads,
        "Capacity": lambda r: fixed(r.capacity),
        "Head replicas": head_replicas,
        hours: lambda r: significant(r.economics.device_hours),
        "Only drafting": lambda r: significant(r.economics.drafting_only_hours),
        "Less idle": lambda r: significant(awake_hours(r)),
        "Over the first": lambda r: fixed(ratio(awake_hours(r), base) if r.figures.held else None),
    }
    remarks = [
        f"The cheapest run that held, in a search of the heads' capacity from "
        f"{1 / _MOST_CAPACITY:g} to {_MOST_CAPACITY:g} times the scenario's, to within 5%. "
        "Head replicas are a mean.",
        "Less idle leaves out the time in which a model could have slept, with no request and no "
        "target. A tail that is awake only to draft is still charged.",
    ]
    warnings = [
        f"{_TITLES[result.arm]} never held the target, so its best run is shown."
        for result in results
        if not result.figures.held
    ]
    return Table(
        "To hold the latency target (simulated)", tabulate(results, columns), remarks, warnings
    )


def _dedicated_drafters(models: Collection[ModelSpec]) -> dict[str, ModelSpec]:
    """Each target would buy the smallest model that may draft for it."""
    by_size, found = sorted(models, key=lambda model: model.profile.weight_bytes), {}
    for head in models:
        able = (d for d in by_size if d is not head and not cannot_pair(head.profile, d.profile))
        if head.speculates and (drafter := next(able, None)):
            found[head.name] = drafter
    return found


def _merit(result: ArmRun) -> tuple[bool, float]:
    held = result.figures.held
    return held, -(result.economics.device_hours or 0) if held else result.figures.fleet.good


def _capacity(heads: Sequence[ModelSpec], factor: float) -> float:
    """What `factor` comes to: a fixed count is rounded, and `target_requests` is not."""
    sizes = [
        (_times(size, factor), size) if isinstance(size, int) else (size.max * factor, size.max)
        for size in (head.replicas for head in heads)
    ]
    return sum(new for new, _ in sizes) / sum(old for _, old in sizes) if sizes else 1.0


def _times(replicas: int, factor: float) -> int:
    return max(min(replicas, 1), round(replicas * factor))


def _resized(model: ModelSpec, factor: float) -> int | ScalingConfig:
    """That many times the replicas, at any load."""
    if isinstance(scaling := model.replicas, int):
        return _times(scaling, factor)
    requests = scaling.target_requests or usual_requests(model.costs.on_gpu)
    changes = {
        "min": _times(scaling.min, factor),
        "max": _times(scaling.max, factor),
        "initial": scaling.initial and _times(scaling.initial, factor),
        "target_requests": requests / factor,
    }
    return scaling.model_copy(update=changes)
