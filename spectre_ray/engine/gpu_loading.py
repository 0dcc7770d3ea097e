"""Puts a model on a GPU: checks the kernels, loads it, fills the rest with KV, records graphs."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from spectre_ray.engine.engine import Limits
from spectre_ray.engine.gpu_runner import GpuRunner
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Runner
from spectre_ray.engine.setup import GPU_FILL, Device, Setup, gpu_working_bytes, kv_block_bytes
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS, Extent
from spectre_ray.kernels.gpu.checks import GRAPHS, Vetting, vetted_ops
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.kernels.gpu.samples import Proportions, Samples
from spectre_ray.kernels.interface import Kernels
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.decoder import Model
from spectre_ray.models.fields import ModelError
from spectre_ray.models.ranks import ALONE, Ranks

_MOST_SEQUENCES = 256  # in a graph
_WAITING_OPS = {"rotate_and_cache", "attend", "mix_experts"}  # whose stand-ins cannot be recorded


class Loaded(NamedTuple):
    passes: Passes
    runner: Runner
    fallbacks: dict[str, str]


def load_on_gpu(
    gpu: Gpu,
    outline: Outline,
    build: Callable[[Kernels, bool], Model],
    setup: Setup,
    limits: Limits,
    ranks: Ranks = ALONE,
) -> Loaded:
    """`build(kernels, int8)` reads the weights."""
    assert setup.dtype
    dtype, vetting = getattr(torch, setup.dtype), Vetting(ranks.least)
    samples = Samples(proportions(outline, ranks, setup.int8 or setup.int8_copy), gpu.device, dtype)
    kernels = TorchKernels(gpu.device, dtype, vetted_ops(samples, vetting))
    try:
        model, copy = build(kernels, setup.int8), build(kernels, True) if setup.int8_copy else None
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
    passes = Passes(model, min(fitting, limits.kv_blocks), copy, ranks)

    if not isinstance(outline, Architecture):
        vetting.fallbacks[GRAPHS] = "the model runs through transformers"
    elif waiting := _WAITING_OPS & vetting.fallbacks.keys():
        vetting.fallbacks[GRAPHS] = f"they need Triton's {min(waiting)}"
    else:
        width = min(blocks_for(limits.max_model_len), passes.kv_blocks)
        largest = Extent(limits.max_batch_tokens, _MOST_SEQUENCES, width, limits.max_batch_tokens)
        passes.record_graphs(gpu, largest, vetting)
    return Loaded(passes, GpuRunner(passes, gpu, kernels.ops), vetting.fallbacks)


def kv_room(memory: Memory, share: float) -> int:
    """What is left of a replica's share, or what is really free if that is less."""
    own = share * memory.total
    return int(min(GPU_FILL * own - memory.held, memory.free - (1 - GPU_FILL) * own / 2))


def proportions(model: Outline, ranks: Ranks, int8: bool) -> Proportions:
    heads, kv_heads = (len(ranks.share(count)) for count in (model.heads, model.kv_heads))
    sizes = model.hidden_size, heads, kv_heads, model.head_dim, model.vocab_size
    if not isinstance(model, Architecture):
        return Proportions(*sizes, rope=False, int8=int8)
    mixture = model.mixture
    routing = (mixture.experts, mixture.top_k, mixture.rescales) if mixture else ()
    return Proportions(*sizes, model.qkv_bias, model.head_norm, True, int8, *routing)
