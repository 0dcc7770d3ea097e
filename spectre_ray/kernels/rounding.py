"""Rounds weights to int8, and widens a checkpoint's quantised ones."""

import torch
from torch import Tensor

from spectre_ray.kernels.interface import Quantized

_VALUES_AT_ONCE = 1 << 22


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """An [outputs, inputs] weight as whole steps, and the fp32 size of each output's step."""
    scales = (weight.abs().amax(dim=1).float() / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def dequantize(
    weight: Quantized, dtype: torch.dtype = torch.float32, device: torch.device | None = None
) -> Tensor:
    wide = torch.empty(weight.steps.shape, dtype=dtype, device=device)
    groups, rows = weight.groups.to(device), max(1, _VALUES_AT_ONCE // wide.shape[1])
    for some in (slice(first, first + rows) for first in range(0, len(wide), rows)):
        steps, zeros, scales = (part[some].to(device).float() for part in weight[:3])
        wide[some] = (steps - zeros[:, groups]) * scales[:, groups]
    return wide
