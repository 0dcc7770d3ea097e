"""Builds a warm engine from a checkpoint, on a CPU or a GPU, or one of its other ranks."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import Loaded, load_on_gpu
from spectre_ray.engine.group import Group
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.engine.setup import Device, Dtype, Rank, Setup
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.gpu.device import Gpu, NoGpuError
from spectre_ray.kernels.interface import EXACT, Kernels, Quantization
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Decoder, Model, add_lora_slots
from spectre_ray.models.fields import ModelError
from spectre_ray.models.ranks import ALONE, Ranks
from spectre_ray.models.weights import StoredWeights


def load_engine(
    checkpoint: Checkpoint, setup: Setup, limits: Limits, rank: Rank | None = None
) -> Engine:
    """On a GPU, the engine's limits may be less than these: its KV pool is what fits."""
    loaded = _load(checkpoint, setup, limits, rank)
    warm_up(loaded.runner)
    blocks = loaded.passes.kv_blocks
    window = min(limits.max_model_len, blocks * BLOCK_TOKENS)
    limits = replace(limits, kv_blocks=blocks, max_model_len=window)
    text = checkpoint.tokenizer(), checkpoint.end_tokens
    chat, lora = checkpoint.tokenization.chat_format, loaded.passes.lora_slots()
    return Engine(loaded.runner, *text, limits, loaded.fallbacks, setup.int8_copy, chat, lora)


def follow(checkpoint: Checkpoint, setup: Setup, limits: Limits, rank: Rank) -> NoReturn:
    """Loads this rank's share, and takes part in each of rank 0's passes."""
    _load(checkpoint, setup, limits, rank).passes.follow()


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    quantization: Quantization = EXACT,
    *,
    max_positions: int,
    dtype: Dtype | None = None,
    ranks: Ranks = ALONE,
) -> Model:
    outline = checkpoint.outline
    outline.check_split(ranks.count)
    weights = StoredWeights(checkpoint, dtype, kernels.device)
    if isinstance(outline, Architecture):
        return Decoder(outline, weights, kernels, max_positions, quantization, ranks)
    from spectre_ray.models.transformers_backend import (
        TransformersModel,  # transformers takes seconds
    )

    return TransformersModel(
        checkpoint.folder, outline, kernels, dtype or checkpoint.dtype, quantization
    )


def _gpu(rank: Rank | None) -> Gpu:
    try:
        return Gpu(rank.gpu, has_peers=True) if rank else Gpu()
    except NoGpuError as error:
        raise ModelError(f"{error}; mend that, or say `device: cpu`") from None


def _load(checkpoint: Checkpoint, setup: Setup, limits: Limits, rank: Rank | None) -> Loaded:
    # The backend comes first: it may wait for the compile lock, which rank 0 holds in warm-up.
    backend = _gpu(rank) if setup.device is Device.CUDA else CpuKernels(setup.threads)
    ranks = Group(rank, backend.device) if rank else ALONE
    build = partial(
        load_model, checkpoint, max_positions=limits.max_model_len, dtype=setup.dtype, ranks=ranks
    )
    if not isinstance(backend, CpuKernels):
        setup = replace(setup, dtype=setup.dtype or Dtype(checkpoint.dtype))
        return load_on_gpu(backend, checkpoint.outline, build, setup, limits, ranks, checkpoint.fp8)
    model = build(backend, setup.quantization)
    copy = build(backend, DRAFTING) if setup.int8_copy else None
    adapters = add_lora_slots(model, setup.lora_slots, setup.max_adapter_rank)
    passes = Passes(model, ranks.least(limits.kv_blocks), copy, ranks, adapters=adapters)
    return Loaded(passes, CpuRunner(passes), {})
