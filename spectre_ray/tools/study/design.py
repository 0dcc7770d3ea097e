"""Joins a study with the files that it names: all that is known before its first run."""

from pathlib import Path

from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.tools.sim.documents import errors_under
from spectre_ray.tools.sim.workload import Workload
from spectre_ray.tools.study.schema import WHOLE_FLEET, Study, by_model, matching
from spectre_ray.tools.study.variants import variants_of
from spectre_ray.tools.traffic.schedule import Poisson


class Design:
    def __init__(self, path: Path, trace: Path | None) -> None:
        self.study = study = Study.read(path)
        if trace and isinstance(study.traffic.source, Poisson):
            raise ConfigError(
                "traffic.source has `rates`; for --trace, keep only a trace's keys, "
                "as in `source: {duration_s: 600}`"
            )
        self.seeds = range(study.traffic.seed, study.traffic.seed + study.seeds)
        self.fleet_path = path.parent / study.fleet
        with errors_under(str(self.fleet_path)):
            file = ServeFile.read(self.fleet_path, default_host="127.0.0.1")
        self.variants = variants_of(file, study.arms)

        models = [model.name for model in self.variants[0].fleet.models]
        groups = {name: matching([each], models, "groups") for name, each in study.groups.items()}
        self.groups = {WHOLE_FLEET: models} | groups
        self.start_s = by_model(study.start_s, models, "start_s")
        named = matching(study.traffic.models, models, "traffic")
        prices = by_model(study.prices, models, "prices")
        self.workload = Workload(study, trace, models, named, prices)
