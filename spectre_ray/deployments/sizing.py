"""Fits a fleet's KV pools and context lengths to a machine's memory, without loading weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spectre_ray.api.template import ChatTemplate
from spectre_ray.deployments.config import ConfigError, FleetConfig, ModelConfig
from spectre_ray.deployments.gpus import gpu_shares
from spectre_ray.engine.blocks import blocks_for
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.setup import (
    Device,
    Dtype,
    Setup,
    free_tokens,
    gpu_working_bytes,
    kv_block_bytes,
)
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.reports import Profile
from spectre_ray.speculation.lender import MAX_SESSIONS

GIB = 1 << 30
_PROCESS_BYTES = GIB // 2  # a replica's two Python processes
_GPU_PROCESS_BYTES = 2 * GIB  # with CUDA's libraries
_FLEET_SHARE = 0.6  # of the machine, when the config leaves the pools to us
_FEWEST_TOKENS = 2048
_MOST_WINDOWS = 32
_MOST_BYTES = 8 * GIB


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    weight_bytes: int  # over all its ranks
    token_bytes: int  # of KV, on each rank
    max_positions: int
    int8_copy: bool = False
    vocabulary: str = ""
    gpu_share: float = 0.0  # of each rank; 0 is a CPU
    gpu_working_bytes: int = 0

    @property
    def rank_weight_bytes(self) -> int:
        """An int8 copy is at most half the size of its weights."""
        copy_bytes = self.int8_copy * self.weight_bytes // 2
        return (self.weight_bytes + copy_bytes) // self.config.tensor_parallel

    @property
    def fewest_kv_blocks(self) -> int:
        config = self.config
        if config.kv_cache_gib:
            return int(config.kv_cache_gib * GIB) // (self.token_bytes * BLOCK_TOKENS)
        return blocks_for(config.max_model_len or min(self.max_positions, _FEWEST_TOKENS))

    def limits(self, default_tokens: int) -> Limits:
        """On a GPU the pool is an upper bound, which the engine lowers to what fits."""
        config, on_gpu = self.config, bool(self.gpu_share)
        window = config.max_model_len or self.max_positions
        running, batch_tokens = config.batch_limits(on_gpu)
        if config.kv_cache_gib:
            blocks = self.fewest_kv_blocks
        elif on_gpu:
            blocks = (running + MAX_SESSIONS) * blocks_for(window)
        else:
            tokens = min(default_tokens, _MOST_WINDOWS * window, _MOST_BYTES // self.token_bytes)
            blocks = blocks_for(max(tokens, config.max_model_len or 1))
        return Limits(
            min(window, blocks * BLOCK_TOKENS), blocks, running, batch_tokens, free_tokens(on_gpu)
        )

    def setup(self, cores: int) -> Setup:
        config = self.config
        return Setup(
            device=Device.CUDA if self.gpu_share else Device.CPU,
            dtype=None if config.dtype == "auto" else Dtype(config.dtype),
            int8=config.quantization == "int8",
            int8_copy=self.int8_copy,
            threads=config.threads or max(1, cores // config.tensor_parallel),
            gpu_share=self.gpu_share,
            fewest_kv_blocks=self.fewest_kv_blocks,
        )

    def profile(self) -> Profile:
        """All that decides who may draft for whom. A replica fills in the rest."""
        config = self.config
        drafters, targets = config.speculation.drafters, config.drafting.targets
        return Profile(
            id=config.name,
            model=config.name,
            node="",
            pid=0,
            vocabulary=self.vocabulary,
            weight_bytes=self.weight_bytes,
            window=self.max_positions,
            borrowing=config.speculation.borrowing(),
            drafters=None if drafters is None else frozenset(drafters),
            targets=None if targets is None else frozenset(targets),
            max_own_requests=config.drafting.max_own_requests,
            max_targets=config.drafting.max_targets,
            gpu_share=self.gpu_share,
        )

    def memory_bytes(self, kv_blocks: int) -> int:
        """Of its node, for one rank with its pool full."""
        if self.gpu_share:
            return _GPU_PROCESS_BYTES
        return self.rank_weight_bytes + _PROCESS_BYTES + kv_blocks * BLOCK_TOKENS * self.token_bytes


def survey(fleet: FleetConfig, gpus: int = 0) -> list[Footprint]:
    """Checks each model's small files against its config, for a cluster with `gpus`."""
    keys = [f"models[{index}]" for index in range(len(fleet.models))]
    opened, vocabularies = zip(*map(_open, fleet.models, keys), strict=True)
    sizes = list(map(_weight_bytes, fleet.models, opened))
    # The application that is joined has shared out the GPUs already.
    shares = gpu_shares(fleet.models, sizes, 0 if fleet.join else gpus)
    models = list(map(_footprint, fleet.models, opened, vocabularies, shares, keys))
    targets = [model.profile() for model in models]
    return [replace(model, int8_copy=_keeps_int8_copy(model, targets)) for model in models]


def _keeps_int8_copy(model: Footprint, targets: Sequence[Profile]) -> bool:
    """Unless its config says: if it could be borrowed, and reading weights is what takes time."""
    if model.config.quantization == "int8":
        return False
    if model.config.drafting.int8 is not None:
        return model.config.drafting.int8
    drafter = model.profile()
    return not model.gpu_share and not all(cannot_pair(target, drafter) for target in targets)


def _open(model: ModelConfig, key: str) -> tuple[Checkpoint, str]:
    """Also returns the digest of its vocabulary."""
    try:
        checkpoint = Checkpoint.fetch(model.source, model.revision, weights=False)
        outline = checkpoint.outline
        vocabulary = checkpoint.vocabulary_digest()
        ChatTemplate.of(checkpoint)
    except ModelError as error:
        raise ConfigError(f"{key}.source: {error}") from None
    try:
        outline.check_split(model.tensor_parallel)
    except ModelError as error:
        raise ConfigError(f"{key}.tensor_parallel is {model.tensor_parallel}; {error}") from None
    if (model.max_model_len or 0) > outline.max_positions:
        raise ConfigError(
            f"{key}.max_model_len is {model.max_model_len}; "
            f"the model has {outline.max_positions} positions"
        )
    return checkpoint, vocabulary


def _dtype(model: ModelConfig, checkpoint: Checkpoint) -> Dtype:
    return Dtype(checkpoint.dtype if model.dtype == "auto" else model.dtype)


def _weight_bytes(model: ModelConfig, checkpoint: Checkpoint) -> int:
    itemsize = 1 if model.quantization == "int8" else _dtype(model, checkpoint).itemsize
    return checkpoint.outline.parameters * itemsize


def _footprint(
    model: ModelConfig, checkpoint: Checkpoint, vocabulary: str, gpu_share: float, key: str
) -> Footprint:
    outline, dtype = checkpoint.outline, _dtype(model, checkpoint)
    running, tokens = model.batch_limits(on_gpu=bool(gpu_share))
    if tokens <= running:
        raise ConfigError(
            f"{key}: max_batch_tokens ({tokens}) must be above max_running_requests ({running})"
        )
    device = Device.CUDA if gpu_share else Device.CPU
    block_bytes = kv_block_bytes(outline, device, dtype, model.tensor_parallel)
    footprint = Footprint(
        model,
        _weight_bytes(model, checkpoint),
        block_bytes // BLOCK_TOKENS,
        outline.max_positions,
        vocabulary=vocabulary,
        gpu_share=gpu_share,
        gpu_working_bytes=gpu_working_bytes(outline, dtype, tokens),
    )
    needed = model.max_model_len or BLOCK_TOKENS
    if model.kv_cache_gib and footprint.fewest_kv_blocks < blocks_for(needed):
        raise ConfigError(
            f"{key}.kv_cache_gib is {model.kv_cache_gib:g}; "
            f"{needed} tokens take {blocks_for(needed) * block_bytes / GIB:.3g} GiB"
        )
    return footprint


def default_kv_tokens(fleet: Sequence[Footprint], memory_bytes: int) -> int:
    """The pool that each replica on a CPU can have if all of them share this machine."""
    spare, token_bytes = _FLEET_SHARE * memory_bytes, 0
    for model in fleet:
        is_given = bool(model.config.kv_cache_gib or model.gpu_share)
        spare -= model.config.ranks * model.memory_bytes(is_given * model.fewest_kv_blocks)
        token_bytes += 0 if is_given else model.config.ranks * model.token_bytes
    return max(_FEWEST_TOKENS, int(spare / max(token_bytes, 1)))


def memory_needs(fleet: Sequence[Footprint], total_bytes: int) -> list[int]:
    """Of each model, over all its replicas and ranks."""
    tokens = default_kv_tokens(fleet, total_bytes)
    return [each.config.ranks * each.memory_bytes(each.limits(tokens).kv_blocks) for each in fleet]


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
