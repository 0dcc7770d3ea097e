"""Joins a study with the files that it names: all that is known before its first run."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.tools.bench.traffic.result import ANY_MODEL, Settings
from spectre_ray.tools.bench.traffic.schedule import Arrival, Poisson
from spectre_ray.tools.sim.offer import Offer
from spectre_ray.tools.study.schema import WHOLE_FLEET, Study, matching
from spectre_ray.tools.study.variants import Variant, variants_of


@dataclass(frozen=True)
class Design:
    study: Study
    variants: list[Variant]
    groups: dict[str, list[str]]  # of models, the whole fleet first
    offer: Offer
    files: tuple[Path, ...]  # that it was read from

    @classmethod
    def read(cls, path: Path, trace: Path | None = None) -> "Design":
        study = Study.parse(read_yaml(path))
        if trace and isinstance(study.traffic.source, Poisson):
            raise ConfigError(
                "traffic.source has `rates`; for --trace, keep only a trace's keys, "
                "as in `source: {duration_s: 600}`"
            )
        fleet_path = path.parent / study.fleet
        try:
            file = ServeFile.read(fleet_path, default_host="127.0.0.1")
        except ConfigError as error:
            lines = (f"{fleet_path}: {line}" for line in str(error).splitlines())
            raise ConfigError("\n".join(lines)) from None
        variants = variants_of(file, study.arms)
        models = [model.name for model in variants[0].fleet.models]
        groups = {name: matching(each, models, "groups") for name, each in study.groups.items()}
        for pattern in study.start_s:
            matching(pattern, models, "start_s")
        listed = [name for p in study.traffic.models for name in matching(p, models, "traffic")]
        offer = Offer.of(replace(study.traffic, models=listed), trace, models, "traffic")
        prices = {
            name: price
            for pattern, price in study.prices.items()
            for name in (matching(pattern, models, "prices") if pattern != ANY_MODEL else models)
        }
        files = (path, fleet_path, *filter(None, [trace]))
        study = study.model_copy(update={"prices": prices})
        return cls(study, variants, {WHOLE_FLEET: models} | groups, offer, files)

    @property
    def seeds(self) -> range:
        first = self.study.traffic.seed
        return range(first, first + self.study.seeds)

    def trial(self, variant: Variant, seed: int) -> tuple[Settings, list[Arrival]]:
        """Every variant gets the same requests for a seed."""
        traffic, arrivals = self.offer.draw(seed)
        target, prices = self.study.latency_target, self.study.prices
        return Settings(
            label=variant.title, traffic=traffic, target=target, prices=prices
        ), arrivals
