"""Multiplies by FP8 weights on FP8 tensor cores, with torch's product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.reference import Matrix

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_ROW_ALIGNMENT = 4  # cuBLAS needs it where there is a scale for each group of inputs
_VALUES_AT_ONCE = 1024


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def _to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,  # [groups, padded_rows]
    rows: int,
    padded_rows: int,
    groups: int,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    offsets = (row * groups + group[:, None]) * GROUP + column
    inside = (group < groups)[:, None] & (column < GROUP)
    is_given = (group < tl.where(row < rows, groups, 0))[:, None] & inside
    values = tl.load(x + offsets, is_given, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-10) / LARGEST
    tl.store(out + offsets, (values / scale[:, None]).to(out.dtype.element_ty), inside)
    tl.store(scales + group * padded_rows + row, scale, group < groups)


def fp8_linear(x: Tensor, weight: Matrix) -> Tensor:
    """Each row is scaled by itself, so its result does not depend on the others."""
    assert weight.scales is not None
    (rows, inputs), groups = x.shape, len(weight.scales)
    padded, block = rows + -rows % _ROW_ALIGNMENT, triton.next_power_of_2(inputs // groups)
    rounded, scales = (
        weight.values.new_empty(padded, inputs),
        weight.scales.new_empty(groups, padded),
    )
    block_groups = max(1, _VALUES_AT_ONCE // block)
    _to_fp8[padded, triton.cdiv(groups, block_groups)](
        x, rounded, scales, rows, padded, groups, inputs // groups, _LARGEST, block_groups, block,
        num_warps=min(max(block // 1024, 4), 16),
    )  # fmt: skip
    # Torch checks strides, even that of an axis of one.
    scales = scales.T if groups > 1 else scales.view(padded, 1)
    product = torch._scaled_mm(rounded, weight.values.T, scales, weight.scales, out_dtype=x.dtype)
    return product[:rows]
