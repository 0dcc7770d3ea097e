"""Each half of a layer as one compiled call, so that Python is a small part of a pass."""

import numpy as np

from spectre_ray.kernels.cpu.attention import Cache, Layout, attend, rotate_and_cache
from spectre_ray.kernels.cpu.matmul import inputs_of, matmul, scratch
from spectre_ray.kernels.cpu.packing import Panels
from spectre_ray.kernels.cpu.simd import LANES, at, exp, lane_sum, load, splat, store
from spectre_ray.kernels.cpu.threads import Board
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel


@kernel
def _normalise(x: Floats, weight: Floats, eps: float) -> Floats:
    rows, width = x.shape
    out = scratch(rows, width)
    whole = width - width % LANES
    for row in range(rows):
        squares = splat(0.0)
        for i in range(0, whole, LANES):
            values = load(at(x, (row, i)))
            squares = squares + values * values
        total = lane_sum(squares)
        for i in range(whole, width):
            total += x[row, i] * x[row, i]
        scale = np.float32((total / width + eps) ** -0.5)
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]
    return out


@kernel
def _gate(gate_up: Floats, width: int, out: Floats) -> None:
    for row in range(len(out)):
        for i in range(0, width, LANES):
            gate, up = load(at(gate_up, (row, i))), load(at(gate_up, (row, width + i)))
            store(at(out, (row, i)), gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


@kernel
def norm_and_project(x: Floats, norm: Floats, eps: float, weights: Panels, board: Board) -> Floats:
    return matmul(_normalise(x, norm, eps), weights, board)


@kernel
def attention_block(
    x: Floats,
    norm: Floats,
    eps: float,
    qkv: Panels,
    output: Panels,
    heads: int,
    rope: Floats,
    cache: Cache,
    layout: Layout,
    board: Board,
) -> Floats:
    projected = norm_and_project(x, norm, eps, qkv, board)
    queries = rotate_and_cache(projected, heads, rope, cache, layout)
    return matmul(attend(queries, cache, layout, board), output, board)[:, : x.shape[1]]


@kernel
def mlp_block(
    x: Floats, norm: Floats, eps: float, gate_up: Panels, down: Panels, board: Board
) -> Floats:
    width = inputs_of(down)
    hidden = scratch(len(x), width)
    _gate(norm_and_project(x, norm, eps, gate_up, board), width, hidden)
    return matmul(hidden, down, board)[:, : x.shape[1]]
