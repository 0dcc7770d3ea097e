"""Checks that a fleet's models will start, and names each key at fault. Loads no weights."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, permutations

from spectre_ray.api.generation_config import generation_defaults
from spectre_ray.api.template import ChatTemplate
from spectre_ray.config.footprint import (
    GIB,
    Footprint,
    emulated_footprint,
    footprint_of,
    loaded_bytes,
)
from spectre_ray.config.gpus import accelerator_fault, gpu_shares
from spectre_ray.config.schema import (
    AdapterConfig,
    EmulateConfig,
    FleetConfig,
    LoneModelConfig,
    ModelConfig,
)
from spectre_ray.config.validation import ConfigError
from spectre_ray.emulation.costs import CostError
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.models.adapter import Adapter, adaptable
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ChatTemplateError, ModelError
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.prices import is_unpriced

_HUB_CALLS_AT_ONCE = 16


class _Sources:
    """Checks each source once, however many models name it."""

    def __init__(self) -> None:
        self._checked: dict[tuple[object, ...], Checkpoint | ModelError] = {}
        self._parsed_templates: list[dict[str, str]] = []

    def open(self, model: ModelConfig, key: str) -> Checkpoint:
        source = model.source, model.revision, model.chat_template, not model.emulate
        if source not in self._checked:
            try:
                self._checked[source] = self._check(*source)
            except ModelError as error:
                self._checked[source] = error
        if isinstance(found := self._checked[source], ModelError):
            is_template = model.chat_template and isinstance(found, ChatTemplateError)
            raise ConfigError(f"{key}.{'chat_template' if is_template else 'source'}: {found}")
        return found

    def _check(
        self, source: str, revision: str | None, template: str | None, needs_weights: bool
    ) -> Checkpoint:
        checkpoint = Checkpoint.fetch(source, revision, weights=False).with_template(template)
        _ = checkpoint.outline, checkpoint.end_tokens
        if needs_weights:
            checkpoint.check_weights()
        if (templates := checkpoint.tokenization.templates) not in self._parsed_templates:
            ChatTemplate.of(checkpoint)
            self._parsed_templates.append(templates)
        generation_defaults(checkpoint)
        return checkpoint


def survey(fleet: FleetConfig, gpus: int = 0) -> list[Footprint]:
    """Checks each model against its config, for a cluster with `gpus`. Names every bad one."""
    return _survey(fleet, gpus, _Sources())


def _survey(fleet: FleetConfig, gpus: int, sources: _Sources) -> list[Footprint]:
    faults: list[tuple[int, str]] = []
    opened: dict[int, Checkpoint] = {}
    found: dict[int, Footprint] = {}
    for index, config in enumerate(fleet.models):
        try:
            if config.emulate:
                found[index] = _emulated(config, config.emulate, f"models[{index}]", sources)
            else:
                opened[index] = _open(config, f"models[{index}]", sources)
        except ConfigError as error:
            faults.append((index, str(error)))
    configs = [fleet.models[index] for index in opened]
    sizes = [
        loaded_bytes(config, checkpoint, on_gpu=True)
        for config, checkpoint in zip(configs, opened.values(), strict=True)
    ]
    # The application that is joined has shared out the GPUs already.
    shares = gpu_shares(configs, sizes, 0 if fleet.join else gpus)
    found |= zip(opened, map(footprint_of, configs, opened.values(), shares), strict=True)
    models = [found[index] for index in sorted(found)]
    for index, model in zip(sorted(found), models, strict=True):
        own = [*_limit_faults(model), *_partner_faults(model, models)]
        if is_unpriced(hardware := model.hardware, fleet.gpu_prices):
            key = f"{hardware.kind!r} or " * bool(hardware.kind) + "'*'"
            own.append(f": gpu_prices has no price for its GPU; add one for {key}")
        faults += [(index, f"models[{index}]{fault}") for fault in own]
    if faults:
        raise ConfigError("\n".join(fault for _, fault in sorted(faults)))
    return models


def survey_alone(lone: LoneModelConfig, gpus: int) -> Footprint:
    config = lone.model
    if config.emulate:
        model = _emulated(config, config.emulate, "model", _Sources())
    else:
        share = config.has_gpu(gpus) * (config.num_gpus or lone.gpu_share)
        model = footprint_of(config, _open(config, "model", _Sources()), share)
    if faults := [f"model{fault}" for fault in _limit_faults(model)]:
        raise ConfigError("\n".join(faults))
    return model


def survey_all(fleets: Mapping[str, FleetConfig], gpus: int) -> dict[str, list[Footprint]]:
    """The applications of one file, by name. Those that are joined may draft for one another."""
    surveyed: dict[str, list[Footprint]] = {}
    faults: list[tuple[str, str]] = []
    sources = _Sources()
    for name, fleet in fleets.items():
        try:
            surveyed[name] = _survey(fleet, gpus, sources)
            for index, config in enumerate(fleet.models):
                unfit = _adapter_faults(config, sources.open(config, "")) if config.adapters else []
                faults += [(name, f"models[{index}]{fault}") for fault in unfit]
        except ConfigError as error:
            faults += [(name, line) for line in str(error).splitlines()]
    for name, other in permutations(surveyed, 2):
        if (fleets[name].join or name) == (fleets[other].join or other):
            for index, model in enumerate(surveyed[name]):
                found = _partner_faults(model, surveyed[other])
                faults += [(name, f"models[{index}]{fault}") for fault in found]
    if faults:
        lines = (f"{name}: {fault}" if len(fleets) > 1 else fault for name, fault in faults)
        raise ConfigError("\n".join(lines))
    return surveyed


def _partner_faults(model: Footprint, others: Sequence[Footprint]) -> Iterator[str]:
    """Each of `others` that its config names, and that it could never pair with."""
    named = {*(model.config.speculation.drafters or ()), *(model.config.drafting.targets or ())}
    if not named:
        return
    own = model.profile()
    for other in (each for each in others if each.config.name in named):
        name, profile = other.config.name, other.profile()
        if name in (own.drafters or ()):
            is_alone = other is model and model.config.most_replicas == 1
            if reason := "is its only replica" if is_alone else cannot_pair(own, profile):
                yield f".speculation.drafters has {name!r}, which {reason}; mend or remove it"
        # A target with a list of its own has the last word.
        is_offered = name in (own.targets or ()) and profile.drafters is None
        if is_offered and (reason := cannot_pair(profile, own)):
            yield f".drafting.targets has {name!r}, but {own.model!r} {reason}; mend or remove it"


def _open(model: ModelConfig, key: str, sources: _Sources) -> Checkpoint:
    checkpoint = sources.open(model, key)
    try:
        checkpoint.outline.check_split(model.tensor_parallel)
    except ModelError as error:
        raise ConfigError(f"{key}.tensor_parallel is {model.tensor_parallel}; {error}") from None
    try:
        if model.lora_slots:
            adaptable(checkpoint.outline)
    except ModelError as error:
        raise ConfigError(f"{key}.adapters: {error}") from None
    return checkpoint


def _adapter_faults(model: ModelConfig, base: Checkpoint) -> list[str]:
    """A build does not look for these, so that one lost adapter cannot keep a fleet down."""

    def fault(index: int, listed: AdapterConfig) -> str | None:
        try:
            adapter = Adapter.fetch(listed.source, listed.revision, weights=False)
            adapter.check(base.outline, model.max_adapter_rank)
        except ModelError as error:
            return f".adapters[{index}] ({listed.name}): {error}"
        return None

    with ThreadPoolExecutor(_HUB_CALLS_AT_ONCE) as threads:
        return list(filter(None, threads.map(fault, count(), model.adapters or ())))


def _emulated(model: ModelConfig, keys: EmulateConfig, key: str, sources: _Sources) -> Footprint:
    checkpoint = sources.open(model, key)
    try:
        return emulated_footprint(model, keys, checkpoint)
    except (CostError, ModelError) as error:
        raise ConfigError(f"{key}.emulate: {error}") from None


def _limit_faults(model: Footprint) -> Iterator[str]:
    """Each begins with the key at fault, below the model's own."""
    config = model.config
    if (length := config.max_model_len or 0) > model.max_positions:
        yield f".max_model_len is {length}; the model has {model.max_positions} positions"
        return
    if model.emulation and length > (room := model.emulated_kv_tokens):
        yield f".max_model_len is {length}; the KV pool has {room} tokens, so use at most that"
    running, tokens = config.batch_limits(model.has_gpu_pace)
    if tokens <= running:
        yield f": max_batch_tokens ({tokens}) must be above max_running_requests ({running})"
    needed = config.max_model_len or BLOCK_TOKENS
    if config.kv_cache_gib and model.fewest_kv_blocks < blocks_for(needed):
        gib = blocks_for(needed) * BLOCK_TOKENS * model.token_bytes / GIB
        yield f".kv_cache_gib is {config.kv_cache_gib:g}; {needed} tokens take {gib:.3g} GiB"
    kind = config.accelerator_type
    if fault := accelerator_fault(kind, model.gpu_share, model.fewest_gpu_bytes / GIB):
        yield f".accelerator_type is {kind!r}; {fault}"
