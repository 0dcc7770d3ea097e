"""Gives each of a scenario's models its costs: typed in, from a roofline, or from a profile."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from spectre_ray.config.pricing import Priced, price
from spectre_ray.config.validation import ConfigError
from spectre_ray.emulation.costs import CostError
from spectre_ray.emulation.roofline import gpu_named
from spectre_ray.engine.plan import Shape
from spectre_ray.models.architecture import Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.router import reports
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.profile import Profile
from spectre_ray.tools.sim.rehearsal import Replica
from spectre_ray.tools.sim.scenario.schema import ModelEntry, Scenario

_ANY_LENGTH = 400_000


def models_of(scenario: Scenario, profile: Profile | None) -> dict[str, Model]:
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


def _priced(entry: ModelEntry, profile: Profile | None) -> Priced:
    if entry.pass_ms is not None or entry.gpu is not None:
        source, is_int8 = partial(_outline, entry.source or ""), entry.quantization == "int8"
        priced = price(entry, source, entry.tensor_parallel, is_int8, entry.num_gpus)
    elif profile:
        priced = Priced(profile.costs_of(entry.source or ""), entry.kv_tokens)
    else:
        raise CostError("it has neither `pass_ms` nor `gpu`, so it needs a profile; give --profile")
    limits = _replica(entry, priced).limits(1, 1)
    if limits.max_batch_tokens <= limits.max_running_requests:
        raise CostError(
            f"max_batch_tokens is {limits.max_batch_tokens}; "
            f"use more than max_running_requests, {limits.max_running_requests}"
        )
    return priced


def _replica(entry: ModelEntry, priced: Priced) -> Replica:
    window, batch = entry.max_model_len or priced.max_positions, entry.max_batch_tokens
    return Replica(priced.costs, window, priced.kv_tokens, entry.max_running_requests, batch)


def _outline(source: str) -> Outline:
    return Checkpoint.fetch(source, weights=False).outline


def _model(name: str, entry: ModelEntry, priced: Priced, scenario: Scenario) -> Model:
    def listed(names: list[str] | None) -> frozenset[str] | None:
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
    partners = listed(entry.speculation.drafters), listed(entry.drafting.targets)
    return Model(
        replica,
        structs.replace(entry.tuning.tuned(profile), drafters=partners[0], targets=partners[1]),
        acceptance=scenario.acceptance if entry.acceptance is None else entry.acceptance,
        replicas=entry.replicas,
        start_s=entry.start_s,
        max_queued_requests=entry.max_queued_requests,
        lending=entry.tuning.lending(),
    )
