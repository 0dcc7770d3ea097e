"""Each half of a layer as one compiled call, so that Python is a small part of a pass."""

import math

import numpy as np

from spectre_ray.kernels.cpu.attention import Cache, Layout, Recipe, attend, rotate_and_cache
from spectre_ray.kernels.cpu.linking import by_address
from spectre_ray.kernels.cpu.matmul import Matrix, expert_of, inputs_of, matmul, scratch
from spectre_ray.kernels.cpu.simd import LANES, at, exp, lane_sum, load, splat, store
from spectre_ray.kernels.cpu.threads import Board
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel


@kernel
def normalise(x: Floats, weight: Floats, eps: float) -> Floats:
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
def gate(gate_up: Floats, width: int) -> Floats:
    out = scratch(len(gate_up), width)
    for row in range(len(out)):
        for i in range(0, width, LANES):
            gates, up = load(at(gate_up, (row, i))), load(at(gate_up, (row, width + i)))
            store(at(out, (row, i)), gates / (splat(1.0) + exp(splat(0.0) - gates)) * up)
    return out


@kernel
def norm_and_project(x: Floats, norm: Floats, eps: float, weights: Matrix, board: Board) -> Floats:
    return matmul(normalise(x, norm, eps), weights, board)


@kernel
def heads_block(qkv: Floats, recipe: Recipe, cache: Cache, layout: Layout, board: Board) -> Floats:
    window = recipe[-1]
    return attend(rotate_and_cache(qkv, recipe, cache, layout), window, cache, layout, board)


_heads_block = by_address(heads_block)


@kernel
def attention_block(
    x: Floats,
    norm: Floats,
    eps: float,
    qkv: Matrix,
    output: Matrix,
    recipe: Recipe,
    cache: Cache,
    layout: Layout,
    board: Board,
) -> Floats:
    mixed = _heads_block((norm_and_project(x, norm, eps, qkv, board), recipe, cache, layout, board))
    return matmul(mixed, output, board)[:, : x.shape[1]]


@kernel
def _feed_forward(x: Floats, gate_up: Matrix, down: Matrix, board: Board) -> Floats:
    return matmul(gate(matmul(x, gate_up, board), inputs_of(down)), down, board)


@kernel
def mlp_block(
    x: Floats, norm: Floats, eps: float, gate_up: Matrix, down: Matrix, board: Board
) -> Floats:
    return _feed_forward(normalise(x, norm, eps), gate_up, down, board)[:, : x.shape[1]]


@kernel
def _route(scores: Floats, experts: int, top_k: int, rescales: bool) -> Floats:
    """Each expert's share of each token, as [experts, tokens]: 0 unless it is chosen."""
    shares = np.zeros((experts, len(scores)), np.float32)
    for token in range(len(scores)):
        weights, total, chosen = scores[token, :experts], 0.0, 0.0
        top = weights[weights.argmax()]
        for expert in range(experts):
            weights[expert] = math.exp(weights[expert] - top)
            total += weights[expert]
        for _ in range(top_k):
            best = weights.argmax()
            chosen += weights[best]
            shares[best, token], weights[best] = weights[best], -1
        for expert in range(experts):
            shares[expert, token] /= chosen if rescales else total
    return shares


@kernel
def experts_block(
    x: Floats,
    norm: Floats,
    eps: float,
    router: Matrix,
    gate_up: Matrix,
    down: Matrix,
    experts: int,
    top_k: int,
    rescales: bool,
    board: Board,
) -> Floats:
    """Each expert runs once, on all its tokens. A token's experts are summed in their own order."""
    normalised, width = normalise(x, norm, eps), x.shape[1]
    shares = _route(matmul(normalised, router, board), experts, top_k, rescales)
    out, gathered = np.zeros(x.shape, np.float32), scratch(len(x), width)
    tokens = np.empty(len(x), np.int64)
    for expert in range(experts):
        count = 0
        for token in range(len(x)):
            if shares[expert, token] > 0:
                for i in range(width):
                    gathered[count, i] = normalised[token, i]
                tokens[count], count = token, count + 1
        if count:
            results = _feed_forward(
                gathered[:count], expert_of(gate_up, expert), expert_of(down, expert), board
            )
            for row, token in enumerate(tokens[:count]):
                for i in range(width):
                    out[token, i] += shares[expert, token] * results[row, i]
    return out
