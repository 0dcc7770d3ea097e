"""Adds each token's own adapter to a product. A token's result depends on no other's."""

import numpy as np

from spectre_ray.kernels.batch import Ints
from spectre_ray.kernels.cpu.simd import LANES, at, lane_sum, load, splat, store
from spectre_ray.kernels.cpu.threads import Board, job_of, run_all
from spectre_ray.kernels.interface import Floats
from spectre_ray.kernels.jit import kernel

RANKS_AT_ONCE = 4
_TOKENS_IN_A_TASK = 8  # of one adapter, which is then read from memory once for them all


@kernel
def _add_one(x: Floats, lora_a: Floats, lora_b: Floats, rank: int, total: Floats) -> None:
    """All are padded with zeros, to whole vectors and to a multiple of `RANKS_AT_ONCE` rows."""
    for k in range(0, rank, RANKS_AT_ONCE):
        a = b = c = d = splat(0.0)
        for i in range(0, len(x), LANES):
            values = load(at(x, (i,)))
            a = a + values * load(at(lora_a, (k, i)))
            b = b + values * load(at(lora_a, (k + 1, i)))
            c = c + values * load(at(lora_a, (k + 2, i)))
            d = d + values * load(at(lora_a, (k + 3, i)))
        a, b, c, d = splat(lane_sum(a)), splat(lane_sum(b)), splat(lane_sum(c)), splat(lane_sum(d))
        for i in range(0, len(total), LANES):
            first = a * load(at(lora_b, (k, i))) + b * load(at(lora_b, (k + 1, i)))
            second = c * load(at(lora_b, (k + 2, i))) + d * load(at(lora_b, (k + 3, i)))
            store(at(total, (i,)), load(at(total, (i,))) + (first + second))


@kernel
def _add_some(
    x: Floats,
    factors: tuple[Floats, Floats, Ints],
    sizes: tuple[int, int, int],
    tasks: Ints,
    out: Floats,
    task: int,
) -> None:
    (lora_a, lora_b, ranks), (inputs, column, outputs), slot = factors, sizes, tasks[task, 0] - 1
    padded, total = np.zeros(lora_a.shape[2], np.float32), np.empty(lora_b.shape[2], np.float32)
    for token in tasks[task, 1:]:
        if token < 0 or not ranks[slot]:
            return
        for i in range(inputs):
            padded[i] = x[token, i]
        total[:] = 0
        _add_one(padded, lora_a[slot], lora_b[slot], ranks[slot], total)
        for i in range(outputs):
            out[token, column + i] += total[i]


_adding = job_of(_add_some)


@kernel
def add_low_rank(
    x: Floats,
    factors: tuple[Floats, Floats, Ints],
    sizes: tuple[int, int, int],
    tasks: Ints,
    out: Floats,
    board: Board,
) -> None:
    """`factors` are a `LowRank`'s arrays, and `sizes` its inputs, first column and outputs."""
    run_all(board, _adding((x, factors, sizes, tasks, out)), len(tasks))


def tasks_for(slots: Ints) -> Ints:
    """From each token's LoRA slot. A task is a slot and some of its tokens, padded with −1."""
    tasks = []
    for slot in np.unique(slots[slots > 0]):
        tokens = (slots == slot).nonzero()[0]
        tokens = np.append(tokens, [-1] * (-len(tokens) % _TOKENS_IN_A_TASK))
        tasks.append(np.insert(tokens.reshape(-1, _TOKENS_IN_A_TASK), 0, slot, axis=1))
    return np.concatenate(tasks).astype(np.int32)
