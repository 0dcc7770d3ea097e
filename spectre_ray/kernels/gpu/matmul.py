"""The products that cuBLAS does not have: by 8-bit weights, and by each token's own experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.gpu.rows import gate
from spectre_ray.kernels.interface import FP8_GROUP
from spectre_ray.kernels.reference import Matrix

_CHOICES_AT_ONCE = 1024


@triton.jit
def _tile(
    x: tl.tensor,  # [rows], a pointer to each
    is_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    outputs: int,
    inputs: int,
    GROUP: tl.constexpr,  # of inputs under one scale; 0 is all
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """As [columns, rows]: a tensor core takes only its first operand from registers, which is
    where 8-bit weights are widened."""
    total, is_column = tl.zeros([column.shape[0], x.shape[0]], tl.float32), column < outputs
    own = weights + (expert * outputs + column[:, None]) * inputs
    for base in range(0, inputs, BLOCK_INPUTS):
        k = base + tl.arange(0, BLOCK_INPUTS)[None, :]
        a = tl.load(x[:, None] + k, is_row[:, None] & (k < inputs), other=0.0)
        w = tl.load(own + k, is_column[:, None] & (k < inputs), other=0.0).to(a.dtype)
        if GROUP:
            group = scales + (expert * inputs + base) // GROUP * outputs
            product = tl.dot(w, tl.trans(a), input_precision="ieee")
            total += product * tl.load(group + column, is_column, other=0.0)[:, None]
        else:
            total = tl.dot(w, tl.trans(a), total, input_precision="ieee")
    if scales is not None and not GROUP:
        total *= tl.load(scales + expert * outputs + column, is_column, other=0.0)[:, None]
    return total


class _Tiling(NamedTuple):
    """A launch's options."""

    GROUP: int
    BLOCK_ROWS: int
    BLOCK_OUTPUTS: int
    BLOCK_INPUTS: int
    num_warps: int
    num_stages: int


def _tiling(rows: int, x: Tensor, weight: Matrix) -> _Tiling:
    """Few rows get narrow tiles, so that more programs read weights."""
    group = FP8_GROUP if weight.scales is not None and weight.scales.shape[-2] > 1 else 0
    height, width, depth, *launch = (16, 32, 512, 2, 4) if rows <= 16 else (64, 128, 128, 4, 3)
    depth //= x.itemsize
    return _Tiling(group, height, width, min(depth, group or depth), *launch)


@triton.jit(do_not_specialize=["rows"])
def _int8_linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    total = _tile(
        x + row * inputs, row < rows, weights, scales, 0, column, outputs, inputs,
        GROUP, BLOCK_INPUTS,
    )  # fmt: skip
    inside = (row < rows)[None, :] & (column < outputs)[:, None]
    tl.store(out + row[None, :] * outputs + column[:, None], total, inside)


def int8_linear(x: Tensor, weight: Matrix) -> Tensor:
    (outputs, inputs), tiling = weight.values.shape, _tiling(len(x), x, weight)
    out = x.new_empty(len(x), outputs)
    grid = triton.cdiv(len(x), tiling.BLOCK_ROWS), triton.cdiv(outputs, tiling.BLOCK_OUTPUTS)
    _int8_linear[grid](x, *weight, out, len(x), outputs, inputs, **tiling._asdict())
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RESCALES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(scores + token * EXPERTS + expert, expert < EXPERTS, other=-float("inf"))
    weights = tl.exp(row.to(tl.float32) - tl.max(row.to(tl.float32), axis=0))
    place = tl.full([BLOCK], TOP_K, tl.int32)  # of each expert among the chosen
    for index in range(TOP_K):
        best = tl.argmax(tl.where(place < TOP_K, -1.0, weights), axis=0)
        place = tl.where(expert == best, index, place)
    is_chosen = place < TOP_K
    if RESCALES:
        weights = tl.where(is_chosen, weights, 0.0)
    tl.store(choices + token * TOP_K + place, expert, is_chosen)
    tl.store(shares + token * TOP_K + place, weights / tl.sum(weights, axis=0), is_chosen)


def route(scores: Tensor, top_k: int, rescales: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = scores.shape
    choices = scores.new_empty(tokens, top_k, dtype=torch.int32)
    shares = scores.new_empty(tokens, top_k, dtype=torch.float32)
    block = triton.next_power_of_2(experts)
    _route[(tokens,)](scores, choices, shares, experts, top_k, rescales, block, num_warps=1)
    return choices, shares


@triton.jit(do_not_specialize=["total"])
def _group(
    choices: tl.tensor, members: tl.tensor, counts: tl.tensor, total: int, BLOCK: tl.constexpr
) -> None:
    """Lists, for each expert, the indices of the choices that name it."""
    expert, count = tl.program_id(0), 0
    for base in range(0, total, BLOCK):
        index = base + tl.arange(0, BLOCK)
        is_member = tl.load(choices + index, index < total, other=-1) == expert
        place = count + tl.cumsum(is_member.to(tl.int32), axis=0) - 1
        tl.store(members + expert * total + place, index, is_member)
        count += tl.sum(is_member.to(tl.int32), axis=0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["total"])
def _grouped_linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,  # a row for each choice
    members: tl.tensor,
    counts: tl.tensor,
    total: int,
    outputs: int,
    inputs: int,
    CHOICES_PER_ROW: tl.constexpr,  # of x
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    expert = tl.program_id(1).to(tl.int64)
    count = tl.load(counts + expert)
    for base in range(0, count, BLOCK_ROWS):
        index = base + tl.arange(0, BLOCK_ROWS)
        choice = tl.load(members + expert * total + index, index < count, other=0).to(tl.int64)
        product = _tile(
            x + choice // CHOICES_PER_ROW * inputs, index < count, weights, scales, expert, column,
            outputs, inputs, GROUP, BLOCK_INPUTS,
        )  # fmt: skip
        inside = (index < count)[None, :] & (column < outputs)[:, None]
        tl.store(out + choice[None, :] * outputs + column[:, None], product, inside)


def mix_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    experts, total, top_k = len(down.values), choices.numel(), choices.shape[1]
    members, counts = choices.new_empty(experts, total), choices.new_empty(experts)
    _group[(experts,)](choices, members, counts, total, _CHOICES_AT_ONCE)

    def project(rows: Tensor, weight: Matrix, choices_per_row: int) -> Tensor:
        _, outputs, inputs = weight.values.shape
        out, tiling = x.new_empty(total, outputs), _tiling(total // experts, x, weight)
        _grouped_linear[triton.cdiv(outputs, tiling.BLOCK_OUTPUTS), experts](
            rows, *weight, out, members, counts, total, outputs, inputs, choices_per_row,
            **tiling._asdict(),
        )  # fmt: skip
        return out

    results = project(gate(project(x, gate_up, top_k)), down, 1).view(len(x), top_k, x.shape[1])
    return torch.bmm(shares.to(x.dtype)[:, None], results)[:, 0]
