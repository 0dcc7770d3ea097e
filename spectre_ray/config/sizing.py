"""Checks that a fleet's models will start, and fits their KV pools to memory. Loads no weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, permutations

from spectre_ray.api.generation_config import generation_defaults
from spectre_ray.api.template import ChatTemplate
from spectre_ray.config.gpus import accelerator_fault, gpu_shares, may_have_fp8
from spectre_ray.config.pricing import price
from spectre_ray.config.schema import (
    AdapterConfig,
    ConfigError,
    EmulateConfig,
    FleetConfig,
    LoneModelConfig,
    ModelConfig,
)
from spectre_ray.emulation.costs import CostError
from spectre_ray.emulation.loading import Emulation
from spectre_ray.emulation.roofline import gpu_named
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.setup import (
    GPU_FILL,
    Device,
    Dtype,
    Setup,
    free_tokens,
    gpu_working_bytes,
    kv_block_bytes,
)
from spectre_ray.engine.slots import MAX_SESSIONS, blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.kernels.interface import EXACT, FP8_GROUP, Quantization
from spectre_ray.models.adapter import Adapter, projections
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.quantization import is_fp8
from spectre_ray.models.weight_bytes import cpu_bytes, table_values, widened_bytes
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.prices import is_unpriced
from spectre_ray.router.reports import Hardware, Profile

GIB = 1 << 30
_PROCESS_BYTES = GIB // 2  # a replica's two Python processes
_GPU_PROCESS_BYTES = 2 * GIB  # with CUDA's libraries
_EMULATED_PROCESS_BYTES = GIB // 4  # with no torch
_NODE_SHARE = 0.6  # the most that one model's replicas fill, when the config leaves the pool to us
_TOKENS_PER_GIB, _RESERVED_GIB = 1024, 6  # of the node, so a drafter's pool is like its target's
_DRAFTER_BYTES = 2 * GIB  # a model up to this size is likely to be borrowed
_FEWEST_TOKENS = 2048
_HUB_CALLS_AT_ONCE = 16
_MOST_WINDOWS = 32
_MOST_BYTES = 8 * GIB
_AMPLE_TOKENS = 1 << 20
_RANKING_BYTES_PER_S = 3.6e12  # an emulated model ranks as what an H200 reads in its pass


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig  # with a hub model's revision resolved to a commit
    weight_bytes: int  # over all its ranks
    token_bytes: int  # of KV, on each rank
    max_positions: int
    vocabulary: str = ""
    gpu_share: float = 0.0  # of each rank; 0 is a CPU
    parameters: int = 0
    spells_bytes: bool = False
    adapter_bytes: int = 0  # on each rank, with every seat full
    gpu_working_bytes: int = 0
    fp8_saving_bytes: int = 0  # of `weight_bytes`, where its GPU need not widen them
    is_packed: bool = False  # it keeps a checkpoint's 4-bit or 8-bit weights
    emulation: Emulation | None = None
    emulated_kv_tokens: int = 0
    emulated_vocab_size: int | None = None

    @property
    def has_gpu_pace(self) -> bool:
        """Whether it takes a GPU's defaults."""
        return bool(self.gpu_share or self.emulation)

    @property
    def hardware(self) -> Hardware:
        config, ranks = self.config, self.config.tensor_parallel
        if keys := config.emulate:
            return Hardware(ranks, keys.gpu and gpu_named(keys.gpu).name)
        return Hardware(ranks * self.gpu_share, config.accelerator_type, ranks * config.num_cpus)

    @property
    def capacity(self) -> int:
        """The jobs that a replica runs or queues before it refuses one."""
        return self.config.batch_limits(self.has_gpu_pace)[0] + self.config.max_queued_requests

    @property
    def int8_copy(self) -> bool:
        """Unless its config says: if it is small, and reading weights is what takes time."""
        if self.config.quantization is not EXACT or self.emulation:
            return False
        if self.config.drafting.int8 is not None:
            return self.config.drafting.int8
        return not (self.gpu_share or self.is_packed) and self.weight_bytes <= _DRAFTER_BYTES

    @property
    def rank_weight_bytes(self) -> int:
        """An int8 copy is at most that of 16-bit weights, or as large as packed ones."""
        share = 1 if self.is_packed else Quantization.W8A8.itemsize(2) / 2
        copy_bytes = self.int8_copy * int(self.weight_bytes * share)
        whole = self.weight_bytes - self.fp8_saving_bytes + copy_bytes
        return whole // self.config.tensor_parallel + self.adapter_bytes

    @property
    def fewest_kv_blocks(self) -> int:
        config = self.config
        if config.kv_cache_gib:
            return int(config.kv_cache_gib * GIB) // (self.token_bytes * BLOCK_TOKENS)
        tokens = config.max_model_len or min(self.max_positions, _FEWEST_TOKENS)
        return int(blocks_for(self.emulated_kv_tokens or tokens))

    @property
    def fewest_gpu_bytes(self) -> int:
        """The share of a GPU with which one rank can start."""
        kv_bytes = self.fewest_kv_blocks * BLOCK_TOKENS * self.token_bytes
        return math.ceil((self.rank_weight_bytes + self.gpu_working_bytes + kv_bytes) / GPU_FILL)

    def gpu_kv_tokens(self, gpu_bytes: float) -> int:
        """What its pool holds on GPUs of that size."""
        room = GPU_FILL * self.gpu_share * gpu_bytes - self.rank_weight_bytes
        fitting = max(0, int(room - self.gpu_working_bytes)) // (self.token_bytes * BLOCK_TOKENS)
        return min(fitting, self.limits(0).kv_blocks) * BLOCK_TOKENS

    def limits(self, node_bytes: int) -> Limits:
        """On a GPU the pool is an upper bound, which the engine lowers to what fits."""
        config, on_gpu = self.config, self.has_gpu_pace
        window = config.max_model_len or self.max_positions
        running, batch_tokens = config.batch_limits(on_gpu)
        if config.kv_cache_gib or self.emulation:
            blocks = self.fewest_kv_blocks
        elif on_gpu:
            blocks = (running + MAX_SESSIONS) * blocks_for(window)
        else:
            ample = (node_bytes / GIB - _RESERVED_GIB) * _TOKENS_PER_GIB
            room = (
                _NODE_SHARE * node_bytes / config.ranks - self.memory_bytes(0)
            ) / self.token_bytes
            tokens = max(_FEWEST_TOKENS, int(min(ample, room)))
            tokens = min(tokens, _MOST_WINDOWS * window, _MOST_BYTES // self.token_bytes)
            blocks = blocks_for(max(tokens, config.max_model_len or 1))
        # A script repeats only where a request does, which says nothing of real answers.
        remembered = 0 if self.emulation else config.remembered_tokens
        window = min(window, blocks * BLOCK_TOKENS)
        return Limits(window, blocks, running, batch_tokens, free_tokens(on_gpu), remembered)

    def setup(self, cores: int) -> Setup:
        config = self.config
        return Setup(
            device=Device.CUDA if self.gpu_share else Device.CPU,
            dtype=None if config.dtype == "auto" else Dtype(config.dtype),
            quantization=config.quantization,
            int8_copy=self.int8_copy,
            adapter_seats=config.adapter_seats,
            max_adapter_rank=config.max_adapter_rank,
            threads=config.threads or max(1, cores // config.tensor_parallel),
            gpu_share=self.gpu_share,
            allow_slow_kernels=config.allow_slow_kernels,
            fewest_kv_blocks=self.fewest_kv_blocks,
        )

    def profile(self) -> Profile:
        """All that decides who may draft for whom. A replica fills in the rest."""
        config = self.config
        profile = Profile(
            id=config.name,
            model=config.name,
            node="",
            pid=0,
            vocabulary=self.vocabulary,
            parameters=self.parameters,
            spells_bytes=self.spells_bytes,
            weight_bytes=self.weight_bytes,
            window=self.max_positions,
            gpu_share=self.gpu_share,
            is_emulated=bool(self.emulation),
            vocab_size=self.emulated_vocab_size,
            hardware=self.hardware,
        )
        return config.tuned(profile)

    def memory_bytes(self, kv_blocks: int) -> int:
        """Of its node, for one rank with its pool full."""
        if self.emulation:
            return _EMULATED_PROCESS_BYTES
        if self.gpu_share:
            return _GPU_PROCESS_BYTES
        return self.rank_weight_bytes + _PROCESS_BYTES + kv_blocks * BLOCK_TOKENS * self.token_bytes


class _Sources:
    """Checks each source once, however many models name it."""

    def __init__(self) -> None:
        self._checked: dict[tuple[object, ...], Checkpoint | str] = {}  # or its fault
        self._parsed_templates: list[dict[str, str]] = []

    def open(self, model: ModelConfig, key: str) -> Checkpoint:
        source = model.source, model.revision, model.chat_template, not model.emulate
        if source not in self._checked:
            try:
                self._checked[source] = self._check(*source)
            except ModelError as error:
                self._checked[source] = str(error)
        if isinstance(found := self._checked[source], str):
            is_template = model.chat_template and "template" in found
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
        _weight_bytes(config, checkpoint, on_gpu=True)
        for config, checkpoint in zip(configs, opened.values(), strict=True)
    ]
    # The application that is joined has shared out the GPUs already.
    shares = gpu_shares(configs, sizes, 0 if fleet.join else gpus)
    found |= zip(opened, map(_footprint, configs, opened.values(), shares), strict=True)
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
        model = _footprint(config, _open(config, "model", _Sources()), share)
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
        _adapter_values(model, checkpoint.outline)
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
    checkpoint, is_int8 = sources.open(model, key), model.quantization == "int8"
    try:
        priced = price(keys, lambda: checkpoint.outline, model.tensor_parallel, is_int8)
    except (CostError, ModelError) as error:
        raise ConfigError(f"{key}.emulate: {error}") from None
    positions = priced.max_positions or checkpoint.outline.max_positions
    ranking_bytes = round(priced.costs.exact.seconds(Shape(1)) * _RANKING_BYTES_PER_S)
    return Footprint(
        model.model_copy(update={"revision": checkpoint.commit}),
        max(1, ranking_bytes),
        token_bytes=0,
        max_positions=positions,
        vocabulary=checkpoint.vocabulary_digest(),
        emulation=Emulation(priced.costs, keys.acceptance),
        emulated_kv_tokens=priced.kv_tokens or max(_AMPLE_TOKENS, positions),
        emulated_vocab_size=priced.vocab_size,
    )


def _dtype(model: ModelConfig, checkpoint: Checkpoint) -> Dtype:
    return Dtype(checkpoint.dtype if model.dtype == "auto" else model.dtype)


def _weight_bytes(model: ModelConfig, checkpoint: Checkpoint, on_gpu: bool) -> int:
    """A GPU widens a 4-bit or 8-bit checkpoint, and a CPU keeps it packed."""
    rounding = model.quantization
    if on_gpu:
        return widened_bytes(checkpoint.outline, _dtype(model, checkpoint).itemsize, rounding)
    itemsize = None if model.dtype == "auto" else Dtype(model.dtype).itemsize
    return cpu_bytes(checkpoint, itemsize, rounding, model.tensor_parallel)


def _fp8_saving_bytes(model: ModelConfig, checkpoint: Checkpoint) -> int:
    """The tables of the vocabulary are widened, and so is a down projection whose blocks the ranks
    would cut. The rest has up to a scale for each group."""
    outline, is_kept = checkpoint.outline, may_have_fp8(model.accelerator_type)
    if not (is_kept and is_fp8(checkpoint.config) and model.quantization is EXACT):
        return 0
    assert isinstance(outline, Architecture)
    kept, mixture = outline.parameters - table_values(outline), outline.mixture
    width, copies = (mixture.mlp_size, mixture.experts) if mixture else (outline.mlp_size, 1)
    if width % (model.tensor_parallel * FP8_GROUP):
        kept -= (
            len(mixture.layers if mixture else range(outline.layers))
            * copies
            * width
            * outline.hidden_size
        )
    return int(kept * (_dtype(model, checkpoint).itemsize - 1 - 4 / FP8_GROUP))


def _adapter_values(model: ModelConfig, outline: Outline) -> int:
    """On each rank. One of each pair of factors is split, and it is taken to be the smaller."""
    sizes = projections(outline).values() if model.adapter_seats else ()
    row = sum(max(size) + min(size) // model.tensor_parallel for size in sizes)
    return model.adapter_seats * model.max_adapter_rank * row


def _footprint(model: ModelConfig, checkpoint: Checkpoint, gpu_share: float) -> Footprint:
    outline, dtype = checkpoint.outline, _dtype(model, checkpoint)
    _, tokens = model.batch_limits(on_gpu=bool(gpu_share))
    device = Device.CUDA if gpu_share else Device.CPU
    return Footprint(
        # A branch can move, and every replica and rank must hold the same weights.
        model.model_copy(update={"revision": checkpoint.commit}),
        _weight_bytes(model, checkpoint, on_gpu=bool(gpu_share)),
        kv_block_bytes(outline, device, dtype, model.tensor_parallel) // BLOCK_TOKENS,
        outline.max_positions,
        vocabulary=checkpoint.vocabulary_digest(),
        parameters=outline.parameters,
        spells_bytes=checkpoint.tokenization.spells_bytes,
        adapter_bytes=_adapter_values(model, outline) * (dtype.itemsize if gpu_share else 4),
        gpu_share=gpu_share,
        gpu_working_bytes=gpu_working_bytes(outline, dtype, tokens),
        fp8_saving_bytes=_fp8_saving_bytes(model, checkpoint) if gpu_share else 0,
        is_packed=bool(checkpoint.integer_scheme) and not gpu_share,
    )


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


def memory_needs(fleet: Sequence[Footprint], total_bytes: int) -> list[int]:
    """Of each model, over all its replicas and ranks."""
    return [m.config.ranks * m.memory_bytes(m.limits(total_bytes).kv_blocks) for m in fleet]


def check_memory(fleet: Sequence[Footprint], total_bytes: int, available_bytes: int) -> int:
    """Returns what the whole fleet needs, if that is available."""
    needs = memory_needs(fleet, total_bytes)
    if sum(needs) > available_bytes:
        largest = needs.index(max(needs))
        raise ConfigError(
            f"too little memory: the fleet needs {sum(needs) / GIB:.1f} GiB and "
            f"{available_bytes / GIB:.1f} GiB is available. models[{largest}] "
            f"({fleet[largest].config.name}) takes {needs[largest] / GIB:.1f} GiB; "
            "lower its kv_cache_gib, max_model_len or replicas"
        )
    return sum(needs)
