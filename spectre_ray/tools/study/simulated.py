"""Runs a study's variants in the simulator, with the costs that their own configs imply."""

import math
from contextlib import closing
from pathlib import Path

from msgspec import structs

from spectre_ray.config.footprint import Footprint
from spectre_ray.config.pricing import Priced
from spectre_ray.config.schema import CostKeys
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.router.custom import OwnPolicies
from spectre_ray.tools.costs import price_model, read_profile
from spectre_ray.tools.sim.documents import errors_under
from spectre_ray.tools.sim.fleet.model import START_S, ModelSpec
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.run import FleetSpec, load_policies, simulate_fleet
from spectre_ray.tools.study.design import Design
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.traffic.record import RunSettings, TrafficRun
from spectre_ray.tools.traffic.schedule import Arrival


class Simulation:
    def __init__(self, design: Design, profile: Path | None) -> None:
        first, *others = (design.workload.draw("", seed)[1] for seed in design.seeds[:2])
        if others == [first]:
            raise ConfigError(
                "every seed gives the same requests, so all runs would be alike; set `seeds: 1`, "
                "or give traffic.source a `sample` below 1, such as 0.9"
            )
        self._design, self._profile = design, read_profile(profile)
        paces, gpus = Paces(design.study.host), design.study.gpus
        self.footprints = {each: survey(each.fleet, gpus or 0) for each in design.variants}
        self._fleets = {
            each: FleetSpec(
                list(map(self._model, footprints)),
                paces,
                gpus=gpus or math.inf,
                gpu_prices=each.fleet.gpu_prices,
                placement=each.fleet.placement,
            )
            for each, footprints in self.footprints.items()
        }
        with closing(OwnPolicies("default")) as own:
            for fleet in self._fleets.values():
                load_policies(own, fleet)

    def run(self, variant: Variant, settings: RunSettings, arrivals: list[Arrival]) -> TrafficRun:
        return simulate_fleet(self._fleets[variant], settings, arrivals)

    def _model(self, footprint: Footprint) -> ModelSpec:
        config, design, emulation = footprint.config, self._design, footprint.emulation
        with errors_under(config.name):
            priced = self._priced(footprint)
        if (acceptance := emulation.acceptance if emulation else design.study.acceptance) is None:
            raise ConfigError(
                f"{config.name} has real weights, and a simulation cannot know how good its drafts "
                "are; set `acceptance` to the share of them that a target takes, such as 0.7"
            )
        kv_tokens = priced.kv_tokens
        if config.kv_cache_gib:
            kv_tokens = footprint.fewest_kv_blocks * BLOCK_TOKENS
        window = config.max_model_len or footprint.max_positions
        window = min(window, kv_tokens or window)
        return ModelSpec(
            priced.costs,
            window,
            kv_tokens,
            *config.batch_limits(footprint.has_gpu_pace),
            profile=structs.replace(footprint.profile(), window=window),
            acceptance=acceptance,
            replicas=config.replicas,
            start_s=design.start_s.get(config.name, START_S),
            max_queued_requests=config.max_queued_requests,
            lending=config.lending(),
        )

    def _priced(self, footprint: Footprint) -> Priced:
        config, profile = footprint.config, self._profile
        if footprint.emulation:
            return Priced(footprint.emulation.costs, footprint.emulated_kv_tokens)
        if not (profile or config.accelerator_type):
            raise ConfigError(
                "its costs are unknown; give it an accelerator_type, or give --profile a file "
                "from `spectre profile`"
            )
        is_profiled = profile and config.source in profile.models
        return price_model(
            config.source,
            CostKeys(gpu=None if is_profiled else config.accelerator_type),
            profile,
            revision=config.revision,
            ranks=config.tensor_parallel,
            int8=config.quantization == "int8",
            gpu_share=footprint.gpu_share,
        )
