"""Gives each of a scenario's models its costs, and the profile that the router sees."""

from dataclasses import replace

from msgspec import structs

from spectre_ray.config.pricing import Priced
from spectre_ray.config.schema import Tuning
from spectre_ray.config.validation import ConfigError
from spectre_ray.emulation.roofline import gpu_named
from spectre_ray.engine.plan import Shape
from spectre_ray.router.reports import Hardware, Profile
from spectre_ray.tools.costs import CostProfile, price_model
from spectre_ray.tools.sim.documents import errors_under
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.scenario.schema import ModelEntry, Scenario

_ANY_LENGTH = 400_000


def models_of(scenario: Scenario, profile: CostProfile | None) -> dict[str, ModelSpec]:
    models: dict[str, ModelSpec] = {}
    for index, entry in enumerate(scenario.models):
        with errors_under(f"models[{index}]"):
            priced = price_model(
                entry.source or "",
                entry,
                profile,
                ranks=entry.tensor_parallel,
                int8=entry.quantization == "int8",
                gpu_share=entry.num_gpus,
            )
            models |= {name: _model(name, entry, priced, scenario) for name in entry.names}
    if all(model.profile.weight_bytes for model in models.values()):
        return models
    return {name: _sized_by_its_pass(model) for name, model in models.items()}


def _model(name: str, entry: ModelEntry, priced: Priced, scenario: Scenario) -> ModelSpec:
    def partners(names: list[str] | None, key: str) -> frozenset[str] | None:
        return None if names is None else frozenset(scenario.expand(names, key))

    window = entry.max_model_len or priced.max_positions
    gpus = entry.tensor_parallel * entry.num_gpus * priced.costs.on_gpu
    tuning = Tuning(
        speculation=entry.speculation, drafting=entry.drafting, latency_target=entry.latency_target
    )
    profile = Profile(
        id=name,
        model=name,
        node="",
        pid=0,
        vocabulary=entry.vocabulary,
        weight_bytes=priced.weight_bytes,
        window=min(window or _ANY_LENGTH, priced.kv_tokens or _ANY_LENGTH),
        vocab_size=None if entry.vocabulary else priced.vocab_size,
        hardware=Hardware(gpus, entry.gpu and gpu_named(entry.gpu).name),
    )
    drafters = partners(entry.speculation.drafters, "speculation.drafters")
    targets = partners(entry.drafting.targets, "drafting.targets")
    model = ModelSpec(
        priced.costs,
        window,
        priced.kv_tokens,
        entry.max_running_requests,
        entry.max_batch_tokens,
        profile=structs.replace(tuning.tuned(profile), drafters=drafters, targets=targets),
        acceptance=scenario.acceptance if entry.acceptance is None else entry.acceptance,
        replicas=entry.replicas,
        start_s=entry.start_s,
        max_queued_requests=entry.max_queued_requests,
        lending=tuning.lending(),
    )
    if (tokens := model.limits.max_batch_tokens) <= (most := model.limits.max_running_requests):
        raise ConfigError(
            f"max_batch_tokens is {tokens}; use more than max_running_requests, {most}"
        )
    return model


def _sized_by_its_pass(model: ModelSpec) -> ModelSpec:
    """Placement ranks models by size. Where one's is unknown, a pass's time stands in for all."""
    size = max(1, round(1e12 * model.costs.exact.seconds(Shape(1))))
    return replace(model, profile=structs.replace(model.profile, weight_bytes=size))
