"""The products of a checkpoint's own 4-bit and 8-bit weights, on a CPU."""

import numpy as np
import pytest
import torch

from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.interface import EXACT, Quantization, Quantized
from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.rounding import dequantize

OUTPUTS, INPUTS = 75, 416
GROUPS = {
    "of 32": torch.arange(INPUTS) // 32,
    "of 128, and a short one": torch.arange(INPUTS) // 128,
    "of 20": torch.arange(INPUTS) // 20,
    "one": torch.zeros(INPUTS, dtype=torch.int64),
    "shuffled": torch.randint(5, (INPUTS,), generator=torch.Generator().manual_seed(0)),
}
ROWS = torch.randn(110, INPUTS, generator=torch.Generator().manual_seed(1))
HEIGHTS = [*range(HOST.tile_rows + 3), len(ROWS)]


def quantized(bits, groups, dtype=torch.bfloat16):
    generator, size = torch.Generator().manual_seed(0), (OUTPUTS, int(groups.max()) + 1)
    steps, zeros = (
        torch.randint(2**bits, shape, generator=generator, dtype=torch.uint8)
        for shape in ((OUTPUTS, INPUTS), size)
    )
    return Quantized(steps, zeros, torch.randn(size, generator=generator).to(dtype), groups, bits)


def product(x, weight, quantization=EXACT, threads=1):
    kernels = CpuKernels(threads)
    return kernels.project(x, kernels.matrix(weight, quantization), OUTPUTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_product_has_the_bits_of_the_dequantised_weights(bits, groups, dtype):
    weight, order = quantized(bits, GROUPS[groups], dtype), GROUPS[groups].argsort(stable=True)
    expected = product(ROWS[:, order], dequantize(weight)[:, order])

    for rows in HEIGHTS:
        assert torch.equal(product(ROWS[:rows], weight, threads=1 + rows % 2), expected[:rows])


@pytest.mark.parametrize("groups", ["of 32", "of 128, and a short one", "one"])
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_the_rows_keeps_the_checkpoints_steps_and_scales(bits, groups):
    weight, by_group = quantized(bits, GROUPS[groups]), ROWS.unflatten(1, (-1, 32))
    step = by_group.abs().amax(2, keepdim=True) / 127
    x, wide = ((by_group / step).round() * step).flatten(1).double(), dequantize(weight).double()

    error = product(ROWS, weight, Quantization.W8A8) - x @ wide.T

    assert (error.abs() <= 1e-6 * (x.abs() @ wide.abs().T)).all()


@pytest.mark.parametrize("groups", ["of 20", "shuffled"])
def test_a_rounded_row_depends_on_neither_its_batch_nor_the_threads(groups):
    weight = quantized(4, GROUPS[groups])
    whole, exact = product(ROWS, weight, Quantization.W4A8), product(ROWS, weight)

    assert 0 < (whole - exact).std() < 0.01 * exact.std()
    for rows in HEIGHTS:
        assert torch.equal(product(ROWS[:rows], weight, Quantization.W4A8, threads=2), whole[:rows])


def test_eight_bits_are_rounded_anew_if_four_are_asked_for():
    weight, kernels = quantized(8, GROUPS["of 32"]), CpuKernels()

    np.testing.assert_array_equal(
        *(kernels.matrix(each, Quantization.W4A8) for each in (weight, dequantize(weight)))
    )


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("bits", [4, 8])
def test_an_embedding_is_read_from_its_packed_rows(bits, groups):
    weight, kernels = quantized(bits, GROUPS[groups]), CpuKernels()
    tokens = np.array([74, 0, 9, 9, 31], np.int32)

    np.testing.assert_array_equal(
        kernels.embed(kernels.matrix(weight), tokens), dequantize(weight)[tokens]
    )
