"""Products of int8 rows, by each instruction that this processor has for them.

As a program, `integer_products OUT.npz` records those of another process's instruction set.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import numba
import numpy as np
import torch

from spectre_ray.kernels.cpu import simd
from spectre_ray.kernels.cpu.integer_matmul import (
    PANEL,
    offset_of,
    pack_grouped,
    round_rows,
)
from spectre_ray.kernels.cpu.integer_tile import ROW_WORDS
from spectre_ray.kernels.cpu.simd import at, run_panel
from spectre_ray.kernels.isa import HOST, Dot

BITS, OUTPUTS = (8, 4), 75
DOTS = list(Dot)[list(Dot).index(HOST.dot) :]


def operands(rows, outputs=OUTPUTS, inputs=96):
    """With sizes that differ from group to group, and the extremes that could overflow a sum."""
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((count, inputs), np.float32)
        * np.float32(10) ** random.integers(-2, 3, (count, inputs // 32)).repeat(32, 1).astype("f")
        for count in (rows, outputs)
    )
    x[0], weight[0], weight[1], weight[2], weight[1, ::32] = 5, 3, 3, 0, -3.001
    return x, weight


def _multiply(x, bits, panels, out):
    groups, rows, _ = x.shape
    for index in range(len(panels)):
        panel, sums = at(panels, (index,)), at(out, (0, index * PANEL))
        loop = at(x, (0,)), rows * ROW_WORDS, rows, panel, groups, sums, out.shape[1]
        run_panel(bits, loop, None)


def sample_products(isa):
    """For each of `BITS`. Only the tile is compiled anew, so `isa` has this process's lanes."""
    (x, weight), multiply, products = operands(7), numba.njit(_multiply), []
    for bits in BITS:
        panels = pack_grouped(torch.from_numpy(weight), np.empty, bits)
        out = np.zeros((len(x), len(panels) * PANEL), np.float32)
        with patch.object(simd, "HOST", isa):
            multiply(round_rows(x, panels.shape[1], offset_of(panels)), bits, panels, out)
        products.append(out[:, :OUTPUTS])
    [code] = multiply.inspect_llvm().values()
    assert ("vpdpbusd" in code, ".pmadd" in code) == (isa.dot is Dot.QUADS, isa.dot is Dot.PAIRS)
    return np.stack(products)


if __name__ == "__main__":
    np.savez(sys.argv[1], **{dot: sample_products(replace(HOST, dot=dot)) for dot in DOTS})
