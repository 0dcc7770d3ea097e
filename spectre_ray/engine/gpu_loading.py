"""Puts a model on a GPU: checks the kernels, loads it, fills the rest with KV, records graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from spectre_ray.engine.engine import Limits
from spectre_ray.engine.gpu_runner import GpuRunner
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Runner
from spectre_ray.engine.setup import GPU_FILL, Device, Setup, gpu_working_bytes, kv_block_bytes
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS, Extent
from spectre_ray.kernels.gpu.checks import BANNED, GRAPHS, Vetting, vetted_ops
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.kernels.gpu.samples import Proportions, Samples
from spectre_ray.kernels.interface import Fp8Scheme, Kernels, Quantization
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.decoder import Model, add_lora_slots
from spectre_ray.models.fields import ModelError
from spectre_ray.models.ranks import ALONE, Ranks

_USUAL_SEQUENCES = 256  # in a graph, unless more requests may run
_HEAVY_LAYER_BYTES = 512 << 20  # which take longer to read than the layer's kernels do to launch


class Loaded(NamedTuple):
    passes: Passes
    runner: Runner
    fallbacks: dict[str, str]


def load_on_gpu(
    gpu: Gpu,
    outline: Outline,
    build: Callable[[Kernels, Quantization], Model],
    setup: Setup,
    limits: Limits,
    ranks: Ranks = ALONE,
    fp8: Fp8Scheme | None = None,
) -> Loaded:
    """`build(kernels, quantization)` reads the weights."""
    assert setup.dtype
    dtype, vetting = getattr(torch, setup.dtype), Vetting(ranks.least)
    is_int8 = setup.quantization is Quantization.INT8
    fp8 = fp8 if gpu.has_fp8 and not is_int8 else None
    if fp8 and fp8.is_grouped and not gpu.has_fp8_groups:
        fp8 = fp8._replace(rounds_activations=False)
    shape = replace(proportions(outline, ranks), int8=is_int8 or setup.int8_copy, fp8=fp8)
    ops = vetted_ops(Samples(shape, gpu.device, dtype), vetting)
    _refuse_if_slow(vetting, setup)
    kernels = TorchKernels(gpu.device, dtype, ops, fp8)
    try:
        model = build(kernels, setup.quantization)
        copy = build(kernels, Quantization.INT8) if setup.int8_copy else None
        adapters = add_lora_slots(model, setup.lora_slots, setup.max_adapter_rank)
    except torch.OutOfMemoryError:
        raise ModelError(
            "its weights do not fit on the GPU; use tensor_parallel, or `quantization: int8`"
        ) from None

    room = kv_room(gpu.memory(), setup.gpu_share)
    room -= gpu_working_bytes(outline, setup.dtype, limits.max_batch_tokens)
    fitting = ranks.least(
        max(0, room) // kv_block_bytes(outline, Device.CUDA, setup.dtype, ranks.count)
    )
    if fitting < setup.fewest_kv_blocks:
        raise ModelError(
            f"its share of the GPU has room for {fitting * BLOCK_TOKENS} tokens of KV, and it "
            f"needs {setup.fewest_kv_blocks * BLOCK_TOKENS}; lower max_model_len, kv_cache_gib or "
            "max_batch_tokens, or raise num_gpus or tensor_parallel"
        )
    passes = Passes(model, min(fitting, limits.kv_blocks), copy, ranks, ops, adapters)

    if isinstance(outline, Architecture):
        itemsize = 1 if fp8 else setup.quantization.itemsize(dtype.itemsize)
        layer_bytes = outline.parameters * itemsize / outline.layers / ranks.count
        is_light = bool(outline.mixture) or layer_bytes < _HEAVY_LAYER_BYTES
        _record_graphs(passes, gpu, limits, vetting, are_needed=is_light)
    else:
        vetting.fallbacks[GRAPHS] = "none, because the model runs through transformers"
    _refuse_if_slow(vetting, setup)
    return Loaded(passes, GpuRunner(passes, gpu), vetting.fallbacks)


def _record_graphs(
    passes: Passes, gpu: Gpu, limits: Limits, vetting: Vetting, are_needed: bool
) -> None:
    waiting = vetting.unrecordable
    if GRAPHS in vetting.banned:
        cause: str | None = BANNED
    elif waiting:
        cause = f"they need Triton's {waiting[0]}, which runs as {vetting.fallbacks[waiting[0]]}"
    else:
        tokens, sequences = (
            limits.max_batch_tokens,
            max(_USUAL_SEQUENCES, limits.max_running_requests),
        )
        width = min(blocks_for(limits.max_model_len), passes.kv_blocks)
        cause = passes.record_graphs(gpu, Extent(tokens, sequences, width, tokens), vetting)
    if cause:
        is_chosen = bool(vetting.banned & {GRAPHS, *waiting})
        vetting.fall_back(GRAPHS, "none", cause, is_slow=are_needed and not is_chosen)


def _refuse_if_slow(vetting: Vetting, setup: Setup) -> None:
    if vetting.slow and not setup.allow_slow_kernels:
        name = vetting.slow[0]
        raise ModelError(
            f"it would be many times slower than it should. In place of {name} it has "
            f"{vetting.fallbacks[name]}; mend that, or say `allow_slow_kernels: true`"
        )


def kv_room(memory: Memory, share: float) -> int:
    """What is left of a replica's share, or what is really free if that is less."""
    own = share * memory.total
    return int(min(GPU_FILL * own - memory.held, memory.free - (1 - GPU_FILL) * own / 2))


def proportions(model: Outline, ranks: Ranks) -> Proportions:
    heads, kv_heads = (len(ranks.share(count)) for count in (model.heads, model.kv_heads))
    sizes = model.hidden_size, heads, kv_heads, model.head_dim, model.vocab_size
    if not isinstance(model, Architecture):
        return Proportions(*sizes, rope=False)
    shape = Proportions(*sizes, model.qkv_bias, model.head_norm, nope=bool(model.nope_layers))
    if mixture := model.mixture:
        return replace(
            shape, experts=mixture.experts, top_k=mixture.top_k, rescales=mixture.rescales
        )
    return shape
