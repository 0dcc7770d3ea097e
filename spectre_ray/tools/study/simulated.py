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
from spectre_ray.emulation.costs import CostError
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.router.custom import OwnPolicies
from spectre_ray.tools.costs import price_model, read_profile
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.run import load_policies, simulate_fleet
from spectre_ray.tools.sim.specs import ClusterSpec, ModelSpec, ReplicaSpec
from spectre_ray.tools.study.design import Design
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.traffic.record import TrafficRun


class Simulation:
    def __init__(self, design: Design, profile: Path | None) -> None:
        self._design, study = design, design.study
        first, *others = (design.plan.draw(seed)[1] for seed in design.seeds[:2])
        if others == [first]:
            raise ConfigError(
                "every seed gives the same requests, so all runs would be alike; set `seeds: 1`, "
                "or give traffic.source a `sample` below 1, such as 0.9"
            )
        with closing(OwnPolicies("default")) as own:
            load_policies(
                own, {name for each in design.variants for name in each.fleet.own_policies}
            )
        self._profile = read_profile(profile)
        self._paces = Paces(study.host)
        self.footprints = {each: survey(each.fleet, study.gpus or 0) for each in design.variants}
        self._models = {v: list(map(self._model, each)) for v, each in self.footprints.items()}

    def run(self, variant: Variant, seed: int) -> TrafficRun:
        settings, arrivals = self._design.draw(variant, seed)
        fleet, gpus = variant.fleet, self._design.study.gpus or math.inf
        cluster = ClusterSpec(gpus, fleet.gpu_prices, fleet.placement)
        return simulate_fleet(
            self._models[variant], arrivals, settings, self._paces, cluster=cluster
        )

    def _model(self, footprint: Footprint) -> ModelSpec:
        config, study, emulation = footprint.config, self._design.study, footprint.emulation
        try:
            priced = self._priced(footprint)
        except CostError as error:
            raise ConfigError(f"{config.name}: {error}") from None
        if (acceptance := emulation.acceptance if emulation else study.acceptance) is None:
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
            ReplicaSpec(
                priced.costs, window, kv_tokens, *config.batch_limits(footprint.has_gpu_pace)
            ),
            structs.replace(footprint.profile(), window=window),
            acceptance,
            config.replicas,
            study.start_s_of(config.name),
            config.max_queued_requests,
            config.lending(),
        )

    def _priced(self, footprint: Footprint) -> Priced:
        config, profile = footprint.config, self._profile
        if footprint.emulation:
            return Priced(footprint.emulation.costs, footprint.emulated_kv_tokens)
        is_profiled = profile and config.source in profile.models
        if not (profile or config.accelerator_type):
            raise CostError(
                "its costs are unknown; give it an accelerator_type, or give --profile a file "
                "from `spectre profile`"
            )
        return price_model(
            config.source,
            CostKeys(gpu=None if is_profiled else config.accelerator_type),
            profile,
            revision=config.revision,
            ranks=config.tensor_parallel,
            int8=config.quantization == "int8",
            gpu_share=footprint.gpu_share,
        )
