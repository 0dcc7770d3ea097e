"""Joins a study with the files that it names: all that is known before its first run."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.tools.sim.traffic_plan import TrafficPlan
from spectre_ray.tools.study.schema import WHOLE_FLEET, Study, matching
from spectre_ray.tools.study.variants import Variant, errors_under, variants_of
from spectre_ray.tools.traffic.record import ANY_MODEL, RunSettings
from spectre_ray.tools.traffic.schedule import Arrival, Poisson


@dataclass(frozen=True)
class Design:
    study: Study
    variants: list[Variant]
    groups: dict[str, list[str]]  # of models, the whole fleet first
    plan: TrafficPlan
    files: tuple[Path | None, ...]  # that it was read from

    @classmethod
    def read(cls, path: Path, trace: Path | None = None) -> "Design":
        study = Study.parse(read_yaml(path))
        if trace and isinstance(study.traffic.source, Poisson):
            raise ConfigError(
                "traffic.source has `rates`; for --trace, keep only a trace's keys, "
                "as in `source: {duration_s: 600}`"
            )
        fleet_path = path.parent / study.fleet
        with errors_under(str(fleet_path)):
            file = ServeFile.read(fleet_path, default_host="127.0.0.1")
        variants = variants_of(file, study.arms)
        models = [model.name for model in variants[0].fleet.models]
        groups = {name: matching(each, models, "groups") for name, each in study.groups.items()}
        for pattern in study.start_s:
            matching(pattern, models, "start_s")
        named = [name for p in study.traffic.models for name in matching(p, models, "traffic")]
        plan = TrafficPlan.of(replace(study.traffic, models=named), trace, models, "traffic")
        prices = {
            name: price
            for pattern, price in study.prices.items()
            for name in (matching(pattern, models, "prices") if pattern != ANY_MODEL else models)
        }
        study = study.model_copy(update={"prices": prices})
        return cls(study, variants, {WHOLE_FLEET: models} | groups, plan, (path, fleet_path, trace))

    @property
    def seeds(self) -> range:
        first = self.study.traffic.seed
        return range(first, first + self.study.seeds)

    def draw(self, variant: Variant, seed: int) -> tuple[RunSettings, list[Arrival]]:
        """Every variant gets the same requests for a seed."""
        traffic, arrivals = self.plan.draw(seed)
        target, prices = self.study.latency_target, self.study.prices
        settings = RunSettings(label=variant.title, traffic=traffic, target=target, prices=prices)
        return settings, arrivals
