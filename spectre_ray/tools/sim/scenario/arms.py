"""Runs a fleet without speculation, with dedicated drafters and with lending, on one traffic."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.reports import usual_requests
from spectre_ray.tools.bench.traffic.economics import Economics, economics_of
from spectre_ray.tools.bench.traffic.figures import Figures, figures_of
from spectre_ray.tools.bench.traffic.result import Run, Settings
from spectre_ray.tools.bench.traffic.schedule import Arrival
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.run import simulate
from spectre_ray.tools.sim.scenario.schema import Arm

TITLES: dict[Arm, str] = {
    "none": "No speculation",
    "dedicated": "Dedicated drafters",
    "lending": "Lending",
}
MOST_CAPACITY = 4.0  # the search runs from its inverse up to it
_HALVINGS = 6


@dataclass(frozen=True)
class Result:
    arm: Arm
    capacity: float  # of the heads, over the scenario's
    run: Run
    figures: Figures
    economics: Economics


class Arms:
    def __init__(
        self,
        models: Mapping[str, Model],
        arrivals: Sequence[Arrival],
        settings: Settings,
        host: Host,
        period_s: float,
        announce: Callable[[str], None] = lambda step: None,
    ) -> None:
        self.drafters = dedicated_drafters(models)
        """By head: a model that speculates, and that some other could draft for."""
        self._models, self._arrivals, self.settings = models, arrivals, settings
        self._paces, self._period_s, self._announce = Paces(host), period_s, announce

    def run(self, arm: Arm, factor: float = 1.0) -> Result:
        """With the heads' replicas multiplied by `factor`, as nearly as whole ones can be."""
        heads = self._heads(factor)
        capacity = _capacity([self._models[name] for name in heads], factor)
        self._announce(TITLES[arm] + f", heads × {capacity:.2f}" * (factor != 1))
        models = [heads.get(name, model) for name, model in self._models.items()]
        run = simulate(
            [_plain(model) for model in models] if arm == "none" else models,
            self._arrivals,
            structs.replace(self.settings, label=TITLES[arm]),
            self._paces,
            self._period_s,
            self.drafters if arm == "dedicated" else None,
        )
        return Result(arm, capacity, run, figures_of(run), economics_of(run))

    def run_all(self, arms: Iterable[Arm]) -> list[Result]:
        """Each is charged until the slowest has given its last answer."""
        results = list(map(self.run, arms))
        elapsed_s = max(result.run.elapsed_s for result in results)
        runs = (structs.replace(result.run, elapsed_s=elapsed_s) for result in results)
        return [
            Result(result.arm, result.capacity, run, figures_of(run), economics_of(run))
            for result, run in zip(results, runs, strict=True)
        ]

    def hold(self, first: Result) -> Result:
        """From an arm's run: the cheapest that holds the latency target, or the nearest miss."""
        # A run has a record of every request, so of all but the best only the verdict is kept.
        best, verdicts = first, {self._sizes(1.0): first.figures.held}

        def holds(factor: float) -> bool:
            nonlocal best
            if (sizes := self._sizes(factor)) not in verdicts:
                result = self.run(first.arm, factor)
                best, verdicts[sizes] = max(best, result, key=_merit), result.figures.held
            return verdicts[sizes]

        low, high = (1 / MOST_CAPACITY, 1.0) if first.figures.held else (1.0, MOST_CAPACITY)
        for _ in range(_HALVINGS - 1):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if holds(middle) else (middle, high)
        if not best.figures.held:
            holds(MOST_CAPACITY)
        return best

    def _heads(self, factor: float) -> dict[str, Model]:
        return {name: _resized(self._models[name], factor) for name in self.drafters}

    def _sizes(self, factor: float) -> tuple[object, ...]:
        return tuple(head.replicas for head in self._heads(factor).values())


def dedicated_drafters(models: Mapping[str, Model]) -> dict[str, Model]:
    """Each target would buy the smallest model that may draft for it."""
    by_size = sorted(models.values(), key=lambda model: model.profile.weight_bytes)
    found = {}
    for name, target in models.items():
        able = (
            d for d in by_size if d is not target and not cannot_pair(target.profile, d.profile)
        )
        if target.speculates and (drafter := next(able, None)):
            found[name] = drafter
    return found


def _plain(model: Model) -> Model:
    borrowing = replace(model.profile.borrowing, policy=Policy.OFF)
    return replace(model, profile=structs.replace(model.profile, borrowing=borrowing))


def _merit(result: Result) -> tuple[bool, float]:
    held = result.figures.held
    return held, -(result.economics.device_hours or 0) if held else result.figures.fleet.good


def _capacity(heads: Sequence[Model], factor: float) -> float:
    """What `factor` comes to: a fixed count is rounded, and `target_requests` is not."""
    sizes = [
        (_times(size, factor), size) if isinstance(size, int) else (size.max * factor, size.max)
        for size in (head.replicas for head in heads)
    ]
    return sum(new for new, _ in sizes) / sum(old for _, old in sizes) if sizes else 1.0


def _times(replicas: int, factor: float) -> int:
    return max(min(replicas, 1), round(replicas * factor))


def _resized(model: Model, factor: float) -> Model:
    """That many times the replicas, at any load."""
    if isinstance(scaling := model.replicas, int):
        return replace(model, replicas=_times(scaling, factor))
    requests = scaling.target_requests or usual_requests(model.costs.on_gpu)
    changes = {
        "min": _times(scaling.min, factor),
        "max": _times(scaling.max, factor),
        "initial": scaling.initial and _times(scaling.initial, factor),
        "target_requests": requests / factor,
    }
    return replace(model, replicas=scaling.model_copy(update=changes))
