"""Turns the keys that describe a model's device into its costs, for fleets and for scenarios."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from spectre_ray.config.schema import CostKeys
from spectre_ray.emulation.costs import CostError, Costs, typed
from spectre_ray.emulation.roofline import gpu_named, kv_tokens, roofline
from spectre_ray.models.architecture import Architecture, Outline, non_native_setting


@dataclass(frozen=True)
class Priced:
    costs: Costs
    kv_tokens: int | None  # none is ample
    weight_bytes: int = 0  # typed timings say nothing of these
    max_positions: int | None = None
    vocab_size: int | None = None


def price(
    keys: CostKeys, source: Callable[[], Outline], ranks: int, int8: bool, gpu_share: float = 1.0
) -> Priced:
    """`source` is read only for a roofline with no `config`. A `gpu_share` of 0 is a CPU."""
    if keys.pass_ms is not None:
        costs = typed(keys.pass_ms, on_gpu=gpu_share > 0, context_us=keys.context_us)
        return Priced(costs, keys.kv_tokens)
    if keys.config and (setting := non_native_setting(keys.config)):
        raise CostError(f"config has {setting}, which is not native; give `source` instead")
    gpu = gpu_named(keys.gpu or "")
    outline = Architecture.from_config(keys.config) if keys.config else source()
    outline.check_split(ranks)
    width = 1 if int8 else 2
    size, share = outline.parameters * width, replace(gpu, memory_gb=gpu.memory_gb * gpu_share)
    if (room := keys.kv_tokens or kv_tokens(outline, share, ranks, width)) < 2:
        raise CostError(
            f"its {size / 1e9:.0f} GB of weights do not fit {ranks * gpu_share:g} × {gpu.name}; "
            f"raise {'num_gpus' if gpu_share < 1 else 'tensor_parallel'}, or use quantization: int8"
        )
    costs = roofline(outline, gpu, ranks, width)
    return Priced(costs, room, size, outline.max_positions, outline.vocab_size)
