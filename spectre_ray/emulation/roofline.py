"""A model's costs on a named GPU, from its data sheet. None of this has been checked on a GPU."""

from dataclasses import dataclass

from spectre_ray.emulation.costs import CostError, Costs, PassCosts
from spectre_ray.models.architecture import Architecture, Outline

BANDWIDTH_SHARE = 0.75
COMPUTE_SHARE = 0.6
LAYER_S = 3e-5  # launching and draining a layer's ten or so kernels, within a CUDA graph
_ALL_REDUCE_S = 1e-5
_SIZES = sorted({round(2 ** (step / 4)) for step in range(57)})
_ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class GpuSpec:
    name: str
    memory_gb: float
    bandwidth_gb_s: float
    tflops: float  # dense bf16
    link_gb_s: float  # to a peer, one way


GPUS = {
    gpu.name: gpu
    for gpu in (
        GpuSpec("A10", 24, 600, 125, 32),
        GpuSpec("A100-40GB", 40, 1555, 312, 300),
        GpuSpec("A100", 80, 2039, 312, 300),
        GpuSpec("H100", 80, 3350, 989, 450),
        GpuSpec("H200", 141, 4800, 989, 450),
        GpuSpec("B200", 180, 7700, 2250, 900),
        GpuSpec("L4", 24, 300, 121, 32),
        GpuSpec("L40S", 48, 864, 362, 32),
        GpuSpec("RTX4090", 24, 1008, 165, 32),
    )
}


def gpu_named(name: str) -> GpuSpec:
    if gpu := GPUS.get(name.upper().replace(" ", "").removesuffix("-80GB")):
        return gpu
    raise CostError(f"there is no roofline for a GPU {name!r}; use one of {', '.join(GPUS)}")


def kv_tokens(model: Outline, gpu: GpuSpec, ranks: int = 1, weight_bytes: float = 2) -> int:
    """The room beside its weights, in nine tenths of the memory. Negative if they do not fit."""
    spare = 0.9 * gpu.memory_gb * 2**30 - model.parameters * weight_bytes / ranks
    return int(spare // (model.kv_values_per_token(ranks) * _ACTIVATION_BYTES))


def roofline(model: Outline, gpu: GpuSpec, ranks: int = 1, weight_bytes: float = 2) -> Costs:
    """A pass takes the longer of reading its weights and multiplying, and then attention."""
    byte_s = 1 / (BANDWIDTH_SHARE * gpu.bandwidth_gb_s * 1e9)
    product_s = 2 / (COMPUTE_SHARE * gpu.tflops * 1e12)

    def seconds(tokens: int) -> float:
        read_s = weights_read(model, tokens) * weight_bytes * byte_s
        weights_s = max(read_s, tokens * weights_read(model, 1) * product_s) / ranks
        sent = 2 * (ranks - 1) / ranks * tokens * model.hidden_size * _ACTIVATION_BYTES
        reduce_s = _ALL_REDUCE_S + sent / (gpu.link_gb_s * 1e9) if ranks > 1 else 0.0
        return weights_s + model.layers * (LAYER_S + 2 * reduce_s)

    passes = PassCosts(
        [(tokens, seconds(tokens)) for tokens in _SIZES],
        context_s=model.kv_values_per_token(ranks) * _ACTIVATION_BYTES * byte_s,
        attention_s=2 * model.layers * model.heads * model.head_dim * product_s / ranks,
        head_share=head_share(model),
    )
    assumptions = (
        f"a roofline for {ranks} × {gpu.name}, never checked on one: {weight_bytes:g}-byte weights "
        f"read at {BANDWIDTH_SHARE:.0%} of {gpu.bandwidth_gb_s:g} GB/s, {COMPUTE_SHARE:.0%} of "
        f"{gpu.tflops:g} TFLOP/s, and {LAYER_S * 1e3:g} ms a layer for launches"
    )
    return Costs(passes, assumptions, on_gpu=True)


def weights_read(model: Outline, tokens: int) -> float:
    """By a pass: no embedding table, and the experts that evenly spread tokens would choose."""
    if not isinstance(model, Architecture):
        return model.parameters
    count = model.parameters - (not model.tied_embeddings) * model.vocab_size * model.hidden_size
    if not (mixture := model.mixture):
        return count
    idle = mixture.experts * (1 - mixture.top_k / mixture.experts) ** tokens
    return count - len(mixture.layers) * idle * 3 * mixture.mlp_size * model.hidden_size


def head_share(model: Outline) -> float:
    """Of a token's products, those that give its logits."""
    return min(0.99, model.vocab_size * model.hidden_size / weights_read(model, 1))
