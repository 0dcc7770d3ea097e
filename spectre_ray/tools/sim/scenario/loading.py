"""Joins a scenario with its profile and its trace, and gives each of its models its costs."""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from spectre_ray.config.pricing import Priced
from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.emulation.costs import CostError
from spectre_ray.emulation.roofline import gpu_named
from spectre_ray.engine.plan import Shape
from spectre_ray.models.fields import ModelError
from spectre_ray.router import reports
from spectre_ray.tools.costs import CostProfile, price_model, read_profile
from spectre_ray.tools.sim.scenario.arms import Arms
from spectre_ray.tools.sim.scenario.schema import ModelEntry, Scenario
from spectre_ray.tools.sim.specs import ModelSpec, ReplicaSpec
from spectre_ray.tools.sim.traffic_plan import TrafficPlan
from spectre_ray.tools.traffic.record import RunSettings

_ANY_LENGTH = 400_000


@dataclass(frozen=True)
class LoadedScenario:
    scenario: Scenario
    models: dict[str, ModelSpec]
    files: tuple[Path | None, ...]  # that it was read from

    @classmethod
    def read(cls, path: Path, profile_path: Path | None = None) -> "LoadedScenario":
        scenario = Scenario.parse(read_yaml(path))
        if profile_path is None and scenario.profile:
            profile_path = path.parent / scenario.profile
        models = models_of(scenario, read_profile(profile_path))
        return cls(scenario, models, (path, profile_path))

    def arms(self, trace: Path | None = None) -> Arms:
        scenario, fleet = self.scenario, self.scenario.fleet
        if fleet is None:
            raise ConfigError("there is no `fleet`, so there is no traffic to play")
        named = structs.replace(fleet.traffic, models=scenario.expand(fleet.traffic.models))
        plan = TrafficPlan.of(named, trace, self.models, "fleet.traffic")
        (traffic, arrivals), target = plan.draw(named.seed), fleet.latency_target
        # A copy's own price comes last, and so overrides its entry's.
        priced = sorted(fleet.prices.items(), key=lambda item: item[0] in self.models)
        prices = {each: price for name, price in priced for each in scenario.expand([name])}
        settings = RunSettings(label="", traffic=traffic, target=target, prices=prices)
        return Arms(self.models, arrivals, settings, scenario.host, fleet.decision_period_s)


def models_of(scenario: Scenario, profile: CostProfile | None) -> dict[str, ModelSpec]:
    priced = []
    for index, entry in enumerate(scenario.models):
        try:
            priced.append(_priced(entry, profile))
        except (CostError, ModelError) as error:
            raise ConfigError(f"models[{index}]: {error}") from None
    # Placement ranks models by size. Where one's is unknown, a pass's time stands in for all.
    sizes = [each.weight_bytes for each in priced]
    if not all(sizes):
        sizes = [max(1, round(1e12 * each.costs.exact.seconds(Shape(1)))) for each in priced]
    return {
        name: _model(name, entry, replace(each, weight_bytes=size), scenario)
        for entry, each, size in zip(scenario.models, priced, sizes, strict=True)
        for name in entry.names
    }


def _priced(entry: ModelEntry, profile: CostProfile | None) -> Priced:
    priced = price_model(
        entry.source or "",
        entry,
        profile,
        ranks=entry.tensor_parallel,
        int8=entry.quantization == "int8",
        gpu_share=entry.num_gpus,
    )
    limits = _replica(entry, priced).limits(1, 1)
    if limits.max_batch_tokens <= limits.max_running_requests:
        raise CostError(
            f"max_batch_tokens is {limits.max_batch_tokens}; "
            f"use more than max_running_requests, {limits.max_running_requests}"
        )
    return priced


def _replica(entry: ModelEntry, priced: Priced) -> ReplicaSpec:
    window, batch = entry.max_model_len or priced.max_positions, entry.max_batch_tokens
    return ReplicaSpec(priced.costs, window, priced.kv_tokens, entry.max_running_requests, batch)


def _model(name: str, entry: ModelEntry, priced: Priced, scenario: Scenario) -> ModelSpec:
    def partners(names: list[str] | None) -> frozenset[str] | None:
        return None if names is None else frozenset(scenario.expand(names))

    replica = _replica(entry, priced)
    gpus = entry.tensor_parallel * entry.num_gpus * replica.costs.on_gpu
    profile = reports.Profile(
        id=name,
        model=name,
        node="",
        pid=0,
        vocabulary=entry.vocabulary,
        weight_bytes=priced.weight_bytes,
        window=min(replica.window or _ANY_LENGTH, replica.kv_tokens or _ANY_LENGTH),
        vocab_size=None if entry.vocabulary else priced.vocab_size,
        hardware=reports.Hardware(gpus, entry.gpu and gpu_named(entry.gpu).name),
    )
    drafters, targets = partners(entry.speculation.drafters), partners(entry.drafting.targets)
    return ModelSpec(
        replica,
        structs.replace(entry.tuning.tuned(profile), drafters=drafters, targets=targets),
        acceptance=scenario.acceptance if entry.acceptance is None else entry.acceptance,
        replicas=entry.replicas,
        start_s=entry.start_s,
        max_queued_requests=entry.max_queued_requests,
        lending=entry.tuning.lending(),
    )
