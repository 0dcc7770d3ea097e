"""Joins a scenario with the files that the command names: a profile and a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.emulation.costs import Host
from spectre_ray.tools.bench.traffic.result import Settings
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.offer import Offer
from spectre_ray.tools.sim.profile import read_profile
from spectre_ray.tools.sim.scenario.arms import Arms
from spectre_ray.tools.sim.scenario.models import models_of
from spectre_ray.tools.sim.scenario.schema import Scenario


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    models: dict[str, Model]
    host: Host
    files: tuple[Path, ...]  # that it was read from

    @classmethod
    def read(cls, path: Path, profile_path: Path | None = None) -> "Setup":
        scenario = Scenario.parse(read_yaml(path))
        if profile_path is None and scenario.profile:
            profile_path = path.parent / scenario.profile
        profile = read_profile(profile_path) if profile_path else None
        files = (path, profile_path) if profile_path else (path,)
        return cls(scenario, models_of(scenario, profile), scenario.host, files)

    def arms(
        self, trace: Path | None = None, announce: Callable[[str], None] = lambda step: None
    ) -> Arms:
        scenario, study = self.scenario, self.scenario.fleet
        if study is None:
            raise ConfigError("there is no `fleet`, so there is no traffic to play")
        listed = replace(study.traffic, models=scenario.expand(study.traffic.models))
        traffic, arrivals = Offer.of(listed, trace, self.models, "fleet.traffic").draw(listed.seed)
        # A copy's own price comes last, and so overrides its entry's.
        priced = sorted(study.prices.items(), key=lambda item: item[0] in self.models)
        prices = {each: price for name, price in priced for each in scenario.expand([name])}
        settings = Settings(label="", traffic=traffic, target=study.latency_target, prices=prices)
        return Arms(self.models, arrivals, settings, self.host, study.decision_period_s, announce)
