"""Gives each of a scenario's models its costs: typed in, from a roofline, or from a profile."""

from functools import partial

from spectre_ray.config.pricing import price
from spectre_ray.config.schema import ConfigError
from spectre_ray.emulation.costs import CostError
from spectre_ray.engine.plan import Shape
from spectre_ray.models.architecture import Outline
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
    if entry.pass_ms is not None or entry.gpu is not None:
        source, is_int8 = partial(_outline, entry.source or ""), entry.quantization == "int8"
        priced = price(entry, source, entry.tensor_parallel, is_int8, entry.num_gpus)
        costs, room, size = priced.costs, priced.kv_tokens, priced.weight_bytes
        window = window or priced.max_positions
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


def _outline(source: str) -> Outline:
    return Checkpoint.fetch(source, weights=False).outline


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
