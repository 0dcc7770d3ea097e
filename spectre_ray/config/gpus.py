"""Decides which models run on a GPU, how much of one each replica reserves, and if that will do."""

import math
from collections.abc import Iterable, Iterator, Sequence

from spectre_ray.config.schema import ModelConfig

_OVERHEAD_BYTES = 4 << 30  # what a replica needs of a shared GPU beside its weights, roughly
_BEFORE_AMPERE = ("K80", "P4", "P100", "T4", "V100")
_AMPERE = ("A10G", "A100", "A100-40G", "A100-80G")
# By Ray's names. Where cards of several sizes share a name, this is the largest.
_MEMORY_GIB = {
    "A10G": 22.5, "L4": 22.5, "L40S": 45, "A100-40G": 40, "A100-80G": 80, "A100": 80, "H100": 94,
    "H20": 141, "H200": 141, "RTX-PRO-6000": 96, "B200": 180, "GB200": 186, "B300": 270,
    "GB300": 280,
}  # fmt: skip


def gpu_shares(
    models: Sequence[ModelConfig], weight_bytes: Sequence[int], gpus: int
) -> list[float]:
    """For each model's every rank, in a cluster with `gpus`. 0 is a CPU.

    Where the config does not say, each gets a whole GPU. If there are too few, the largest do,
    and the others share what is left.
    """
    shares, undecided = [0.0] * len(models), []
    for index, model in enumerate(models):
        if model.has_gpu(gpus):
            if model.num_gpus or model.tensor_parallel > 1 or model.accelerator_type:
                shares[index] = model.num_gpus or 1.0
            else:
                undecided.append(index)
    spare = gpus - gpus_needed(models, shares)
    left = spare if spare < 1 else math.floor(spare)
    undecided.sort(key=lambda index: -weight_bytes[index])

    def replicas() -> int:
        return sum(models[index].most_replicas for index in undecided)

    # With none left, only more nodes can help. Those may as well bring a GPU for each.
    while undecided and (
        left <= 0 or replicas() <= left or models[undecided[0]].most_replicas < left
    ):
        shares[undecided[0]] = 1.0
        left -= models[undecided.pop(0)].most_replicas
    needs = {index: weight_bytes[index] + _OVERHEAD_BYTES for index in undecided}
    total = sum(models[index].most_replicas * need for index, need in needs.items())
    for index, need in needs.items():
        # Over several GPUs only equal shares are sure to pack.
        share = left * need / total if left <= 1 else 1 / math.ceil(replicas() / left)
        shares[index] = max(math.floor(100 * share + 1e-6) / 100, 0.01)
    return shares


def gpus_needed(models: Sequence[ModelConfig], shares: Sequence[float]) -> float:
    each = (model.ranks * share for model, share in zip(models, shares, strict=True))
    return round(sum(each), 4)


def may_have_fp8(kind: str | None) -> bool:
    return kind not in _AMPERE


def memory_gib(kind: str | None) -> float | None:
    """Of the largest card with this `accelerator_type`, if that is known."""
    return _MEMORY_GIB.get(kind or "")


def accelerator_fault(kind: str | None, share: float, needed_gib: float) -> str | None:
    """Why a rank would not start on its `share` of this `accelerator_type`, if that is known."""
    name = kind and kind.upper()  # as all of Ray's names for these cards are
    if name in _BEFORE_AMPERE:
        return "use a GPU from Ampere on"
    if name in _MEMORY_GIB and name != kind:
        return f"Ray matches the case too, so use {name!r}"
    if kind in _MEMORY_GIB and needed_gib > (own := share * _MEMORY_GIB[kind]):
        return (
            f"each rank needs {needed_gib:.1f} GiB and has {own:.1f}; use a larger GPU, more "
            "num_gpus or tensor_parallel, `quantization: int8`, or a lower max_model_len"
        )
    return None


def accelerator_warnings(models: Iterable[ModelConfig]) -> Iterator[str]:
    for model in models:
        if (kind := model.accelerator_type) and kind not in _MEMORY_GIB:
            yield (
                f"{model.name} has accelerator_type {kind!r}, whose memory is not known, so its "
                "fit is not checked. It will wait until a node has exactly that name. "
                f"The known ones are {', '.join(_MEMORY_GIB)}."
            )
