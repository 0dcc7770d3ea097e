"""What a model takes of a machine, and the KV pool that then fits. Loads no weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from spectre_ray.config.gpus import may_have_fp8
from spectre_ray.config.pricing import price
from spectre_ray.config.schema import (
    EmulateConfig,
    ModelConfig,
)
from spectre_ray.config.validation import ConfigError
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
from spectre_ray.models.adapter import projections
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.quantization import is_fp8
from spectre_ray.models.weight_bytes import cpu_bytes, table_values, widened_bytes
from spectre_ray.router.reports import Hardware, Profile

GIB = 1 << 30
_PROCESS_BYTES = GIB // 2  # a replica's two Python processes
_GPU_PROCESS_BYTES = 2 * GIB  # with CUDA's libraries
_EMULATED_PROCESS_BYTES = GIB // 4  # with no torch
_NODE_SHARE = 0.6  # the most that one model's replicas fill, when the config leaves the pool to us
_TOKENS_PER_GIB, _RESERVED_GIB = 1024, 6  # of the node, so a drafter's pool is like its target's
_DRAFTER_BYTES = 2 * GIB  # a model up to this size is likely to be borrowed
_FEWEST_TOKENS = 2048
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
    adapter_bytes: int = 0  # on each rank, with every LoRA slot full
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
            lora_slots=config.lora_slots,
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


def footprint_of(model: ModelConfig, checkpoint: Checkpoint, gpu_share: float) -> Footprint:
    outline, dtype = checkpoint.outline, _dtype(model, checkpoint)
    _, tokens = model.batch_limits(on_gpu=bool(gpu_share))
    device = Device.CUDA if gpu_share else Device.CPU
    return Footprint(
        # A branch can move, and every replica and rank must hold the same weights.
        model.model_copy(update={"revision": checkpoint.commit}),
        loaded_bytes(model, checkpoint, on_gpu=bool(gpu_share)),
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


def emulated_footprint(
    model: ModelConfig, keys: EmulateConfig, checkpoint: Checkpoint
) -> Footprint:
    is_int8 = model.quantization is Quantization.INT8
    priced = price(keys, lambda: checkpoint.outline, model.tensor_parallel, is_int8)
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


def loaded_bytes(model: ModelConfig, checkpoint: Checkpoint, on_gpu: bool) -> int:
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
        layers = len(mixture.layers) if mixture else outline.layers
        kept -= layers * copies * width * outline.hidden_size
    return int(kept * (_dtype(model, checkpoint).itemsize - 1 - 4 / FP8_GROUP))


def _adapter_values(model: ModelConfig, outline: Outline) -> int:
    """On each rank. One of each pair of factors is split, and it is taken to be the smaller."""
    sizes = projections(outline).values() if model.lora_slots else ()
    row = sum(max(size) + min(size) // model.tensor_parallel for size in sizes)
    return model.lora_slots * model.max_adapter_rank * row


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
