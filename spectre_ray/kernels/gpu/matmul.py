"""The products that cuBLAS does not have: by int8 weights, and by each token's own experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.gpu.rows import gate
from spectre_ray.kernels.reference import Matrix

_CHOICES_AT_ONCE = 1024


@triton.jit
def _tile(
    x: tl.tensor,  # [rows], a pointer to each
    is_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,  # [columns], counted over all the experts
    is_column: tl.tensor,
    inputs: int,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([x.shape[0], column.shape[0]], tl.float32)
    for base in range(0, inputs, BLOCK_INPUTS):
        k = base + tl.arange(0, BLOCK_INPUTS)
        a = tl.load(x[:, None] + k[None, :], is_row[:, None] & (k < inputs)[None, :], other=0.0)
        is_weight = (k < inputs)[:, None] & is_column[None, :]
        b = tl.load(weights + column[None, :] * inputs + k[:, None], is_weight, other=0)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + column, is_column, other=0.0)[None, :]
    return total


def _blocks(rows: int, x: Tensor) -> tuple[int, int, int]:
    """Rows, outputs and inputs. Few rows get narrow tiles, so that more programs read weights."""
    return (16, 32, 512 // x.itemsize) if rows <= 16 else (64, 128, 128 // x.itemsize)


@triton.jit(do_not_specialize=["rows"])
def _int8_linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_row, is_column = row < rows, column < outputs
    total = _tile(
        x + row * inputs, is_row, weights, scales, column, is_column, inputs, BLOCK_INPUTS
    )
    tl.store(
        out + row[:, None] * outputs + column[None, :], total, is_row[:, None] & is_column[None, :]
    )


def int8_linear(x: Tensor, weight: Matrix) -> Tensor:
    (outputs, inputs), blocks = weight.values.shape, _blocks(len(x), x)
    out = x.new_empty(len(x), outputs)
    grid = triton.cdiv(len(x), blocks[0]), triton.cdiv(outputs, blocks[1])
    _int8_linear[grid](x, *weight, out, len(x), outputs, inputs, *blocks)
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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    expert, is_column = tl.program_id(1).to(tl.int64), column < outputs
    count, stacked = tl.load(counts + expert), expert * outputs + column
    for base in range(0, count, BLOCK_ROWS):
        index = base + tl.arange(0, BLOCK_ROWS)
        is_row = index < count
        choice = tl.load(members + expert * total + index, is_row, other=0).to(tl.int64)
        rows = x + choice // CHOICES_PER_ROW * inputs
        product = _tile(rows, is_row, weights, scales, stacked, is_column, inputs, BLOCK_INPUTS)
        target = out + choice[:, None] * outputs + column[None, :]
        tl.store(target, product, is_row[:, None] & is_column[None, :])


def mix_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    experts, total, top_k = len(down.values), choices.numel(), choices.shape[1]
    members, counts = choices.new_empty(experts, total), choices.new_empty(experts)
    _group[(experts,)](choices, members, counts, total, _CHOICES_AT_ONCE)
    blocks = _blocks(total // experts, x)

    def project(rows: Tensor, weight: Matrix, choices_per_row: int) -> Tensor:
        _, outputs, inputs = weight.values.shape
        out = x.new_empty(total, outputs)
        _grouped_linear[triton.cdiv(outputs, blocks[1]), experts](
            rows, *weight, out, members, counts, total, outputs, inputs, choices_per_row, *blocks
        )
        return out

    results = project(gate(project(x, gate_up, top_k)), down, 1).view(len(x), top_k, x.shape[1])
    return torch.bmm(shares.to(x.dtype)[:, None], results)[:, 0]
