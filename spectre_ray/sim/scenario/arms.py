"""Runs a fleet without speculation, with dedicated drafters and with lending, on one traffic."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from spectre_ray.bench.traffic.economics import Economics, economics_of
from spectre_ray.bench.traffic.figures import Figures, figures_of
from spectre_ray.bench.traffic.result import Run, Settings
from spectre_ray.bench.traffic.schedule import Arrival
from spectre_ray.controller.controller import Policy
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.scaling import usual_target_requests
from spectre_ray.sim.costs import Host
from spectre_ray.sim.fleet.model import Model
from spectre_ray.sim.fleet.paces import Paces
from spectre_ray.sim.fleet.run import simulate
from spectre_ray.sim.scenario.schema import Arm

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
        self._results: dict[tuple[object, ...], Result] = {}

    def run(self, arm: Arm, capacity: float = 1.0) -> Result:
        models = [
            _resized(model, capacity) if name in self.drafters else model
            for name, model in self._models.items()
        ]
        key = arm, *(model.replicas for model in models if model.name in self.drafters)
        if key not in self._results:
            self._announce(TITLES[arm] + f", heads × {capacity:.2f}" * (capacity != 1))
            run = simulate(
                [_plain(model) for model in models] if arm == "none" else models,
                self._arrivals,
                structs.replace(self.settings, label=TITLES[arm]),
                self._paces,
                self._period_s,
                self.drafters if arm == "dedicated" else None,
            )
            self._results[key] = Result(arm, capacity, run, figures_of(run), economics_of(run))
        return self._results[key]

    def hold(self, arm: Arm) -> Result:
        """The cheapest run tried that holds the latency target, or else the nearest miss."""
        tried = [self.run(arm)]
        low, high = (1 / MOST_CAPACITY, 1.0) if tried[0].figures.held else (1.0, MOST_CAPACITY)
        for _ in range(_HALVINGS - 1):
            middle = math.sqrt(low * high)
            tried.append(self.run(arm, middle))
            low, high = (low, middle) if tried[-1].figures.held else (middle, high)
        if not any(result.figures.held for result in tried):
            tried.append(self.run(arm, MOST_CAPACITY))
        if held := [result for result in tried if result.figures.held]:
            return min(held, key=lambda result: result.economics.device_hours or 0)
        return max(tried, key=lambda result: result.figures.fleet.good)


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


def _resized(model: Model, capacity: float) -> Model:
    """That many times the replicas, at any load."""

    def times(replicas: int) -> int:
        return max(min(replicas, 1), round(replicas * capacity))

    if isinstance(scaling := model.replicas, int):
        return replace(model, replicas=times(scaling))
    requests = scaling.target_requests or usual_target_requests(model.costs.on_gpu)
    changes = {
        "min": times(scaling.min),
        "max": times(scaling.max),
        "initial": scaling.initial and times(scaling.initial),
        "target_requests": requests / capacity,
    }
    return replace(model, replicas=scaling.model_copy(update=changes))
