"""Gives each of a scenario's models its costs: typed in, from a roofline, or from a profile."""

from dataclasses import replace

from spectre_ray.config.schema import ConfigError
from spectre_ray.emulation.costs import CostError, typed
from spectre_ray.emulation.roofline import gpu_named, kv_tokens, roofline
from spectre_ray.engine.plan import Shape
from spectre_ray.models.architecture import Architecture, Outline, foreign_about
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.router import reports
from spectre_ray.sim.fleet.model import Model
from spectre_ray.sim.profile import Profile
from spectre_ray.sim.rehearsal import Replica
from spectre_ray.sim.scenario.schema import ModelEntry, Scenario

_ANY_LENGTH = 400_000


def models_of(scenario: Scenario, profile: Profile | None) -> dict[str, Model]:
    priced = []
    for index, entry in enumerate(scenario.models):
        try:
            priced.append(_priced(entry, profile))
        except (CostError, ModelError) as error:
            raise ConfigError(f"models[{index}]: {error}") from None
    # Placement ranks models by size. Where one's is unknown, a pass's time stands in for all.
    sizes = [size for _, size in priced]
    if not all(sizes):
        sizes = [max(1, round(1e12 * r.costs.exact.seconds(Shape(1)))) for r, _ in priced]
    return {
        name: _model(name, entry, replica, size, scenario)
        for entry, (replica, _), size in zip(scenario.models, priced, sizes, strict=True)
        for name in entry.names
    }


def _priced(entry: ModelEntry, profile: Profile | None) -> tuple[Replica, int]:
    """With the bytes of its weights, or 0 if they are not known."""
    window, room, size = entry.max_model_len, entry.kv_tokens, 0
    if entry.pass_ms is not None:
        costs = typed(entry.pass_ms, on_gpu=entry.num_gpus > 0, context_us=entry.context_us)
    elif entry.gpu is not None:
        gpu, outline, ranks = gpu_named(entry.gpu), _outline(entry), entry.tensor_parallel
        outline.check_split(ranks)
        width = 1 if entry.quantization == "int8" else 2
        costs, size = roofline(outline, gpu, ranks, width), outline.parameters * width
        share = replace(gpu, memory_gb=gpu.memory_gb * entry.num_gpus)
        room = room or kv_tokens(outline, share, ranks, width)
        window = window or outline.max_positions
        if room < 2:
            raise CostError(
                f"its {size / 1e9:.0f} GB of weights do not fit {ranks * entry.num_gpus:g} × "
                f"{gpu.name}; raise tensor_parallel or num_gpus, or use quantization: int8"
            )
    elif profile:
        costs = profile.costs_of(entry.source or "")
    else:
        raise CostError("it has neither `pass_ms` nor `gpu`, so it needs a profile; give --profile")
    replica = Replica(costs, window, room, entry.max_running_requests, entry.max_batch_tokens)
    limits = replica.limits(1, 1)
    if limits.max_batch_tokens <= limits.max_running_requests:
        raise CostError(
            f"max_batch_tokens is {limits.max_batch_tokens}; "
            f"use more than max_running_requests, {limits.max_running_requests}"
        )
    return replica, size


def _outline(entry: ModelEntry) -> Outline:
    if not entry.config:
        return Checkpoint.fetch(entry.source or "", weights=False).outline
    if setting := foreign_about(entry.config):
        raise CostError(f"config has {setting}, which is not native; give `source` instead")
    return Architecture.from_config(entry.config)


def _model(name: str, entry: ModelEntry, replica: Replica, size: int, scenario: Scenario) -> Model:
    def listed(names: list[str] | None) -> frozenset[str] | None:
        return None if names is None else frozenset(scenario.expand(names))

    profile = reports.Profile(
        id=name,
        model=name,
        node="",
        pid=0,
        vocabulary=entry.vocabulary,
        weight_bytes=size,
        window=min(replica.window or _ANY_LENGTH, replica.kv_tokens or _ANY_LENGTH),
        borrowing=entry.speculation.borrowing(),
        drafters=listed(entry.speculation.drafters),
        targets=listed(entry.drafting.targets),
        max_own_requests=entry.drafting.max_own_requests,
        max_targets=entry.drafting.max_targets,
    )
    return Model(
        replica,
        profile,
        acceptance=scenario.acceptance if entry.acceptance is None else entry.acceptance,
        replicas=entry.replicas,
        gpus=entry.tensor_parallel * entry.num_gpus * replica.costs.on_gpu,
        start_s=entry.start_s,
        max_queued_requests=entry.max_queued_requests,
        lending=entry.drafting.lending(),
    )
