"""Products on the matrix unit lose nothing of either side, and do not depend on the batch."""

import numpy as np
import pytest
import torch

from spectre_ray.kernels.cpu.amx import pack_tiled, split_rows, unpack_tiled
from spectre_ray.kernels.cpu.matmul import matmul
from spectre_ray.kernels.cpu.packing import Arena
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.isa import HOST

needs_amx = pytest.mark.skipif(not HOST.has_amx, reason="this processor has no AMX")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("size", [(75, 96), (2501, 1024)], ids=["small", "packed in parts"])
def test_packed_weights_keep_every_bit(size):
    weight = random(*size).bfloat16()
    rows = np.arange(len(weight), dtype=np.int32)[::-1]

    unpacked = unpack_tiled(pack_tiled(weight, Arena().take), rows)
    np.testing.assert_array_equal(unpacked, weight.float().flip(0))


def test_three_parts_add_up_to_each_value_exactly():
    x = (random(17, 64) * torch.logspace(-20, 20, 64)).numpy()
    parts = (split_rows(x, 2).astype(np.uint32) << 16).view(np.float32)
    rows = parts.sum(axis=2, dtype=np.float64).transpose(0, 2, 1, 3).reshape(18, 64)

    np.testing.assert_array_equal(rows, np.vstack([x, np.zeros(64)]))


@needs_amx
@pytest.mark.parametrize("inputs", [96, 8192], ids=["short rows", "rows in stretches"])
def test_a_rows_product_is_as_close_as_fp32s_and_the_same_in_any_batch(inputs):
    weight, x = random(300, inputs).bfloat16(), random(100, inputs).numpy()
    panels, pools = pack_tiled(weight, Arena().take), [ThreadPool(1), ThreadPool(3)]
    alone = np.vstack([matmul(row[None], panels, pools[0].board)[:, :300] for row in x])

    exact = x.astype(np.float64) @ weight.double().numpy().T
    assert np.abs(alone - exact).max() < 1e-5 * inputs**0.5
    for rows in (0, 2, 15, 16, 17, 32, 33, 49, 100):
        batched = matmul(x[:rows], panels, pools[rows % 2].board)[:, :300]
        np.testing.assert_array_equal(batched, alone[:rows])
