"""The products of `w8a8` and `w4a8`."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.cpu.integer_matmul import pack_grouped, unpack_grouped
from spectre_ray.kernels.cpu.matmul import matmul
from spectre_ray.kernels.cpu.packing import Arena
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.interface import Quantization
from spectre_ray.kernels.isa import HOST, ISAS
from tests.kernels.integer_products import BITS, DOTS, OUTPUTS, operands, sample_products
from tests.kernels.passes import ODD_SIZES, load, logits_of, random_tokens
from tests.support.checkpoints import FAMILIES, write_checkpoint

WHOLE_GROUPS = {"intermediate_size": 128, "moe_intermediate_size": 32}
RAGGED = random_tokens(1, 33, 100, 7)


def packed(weight, bits):
    panels = pack_grouped(torch.from_numpy(weight), Arena().take, bits)
    return panels, unpack_grouped(panels, np.arange(len(weight), dtype=np.int32))


def product(x, panels, threads=1):
    pool = ThreadPool(threads)
    return matmul(x, panels, pool.board)[:, :OUTPUTS]


def by_groups(values):
    return values.reshape(len(values), -1, 32)


@pytest.mark.parametrize(("bits", "steps"), [(8, 127), (4, 8)])
def test_weights_are_rounded_no_worse_than_to_the_nearest_step_of_their_group(bits, steps):
    _, weight = operands(1, outputs=1100, inputs=1024)  # which is packed in parts
    groups, ours = by_groups(weight[3:]), by_groups(packed(weight, bits)[1][3:])
    largest = np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2)
    step = largest / -steps
    nearest = np.rint(groups / step).clip(-steps, 2 ** (bits - 1) - 1) * step

    errors = [(((each - groups) / largest) ** 2).mean() for each in (ours, nearest)]
    assert errors[0] < 1.03 * errors[1]
    assert not packed(weight, bits)[1][2].any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 7, 200])
def test_a_product_is_that_of_the_rounded_rows_and_weights(bits, rows):
    x, weight = operands(rows)
    panels, rounded = packed(weight, bits)
    step = np.abs(by_groups(x)).max(2, keepdims=True) / np.float32(127)
    steps = (np.rint(by_groups(x) / step) * step).reshape(x.shape).astype(np.float64)

    error = np.abs(product(x, panels, threads=2) - steps @ rounded.T)
    assert (error <= 1e-6 * (np.abs(steps) @ np.abs(rounded.T))).all()


def test_rows_of_zeros_give_zeros_and_no_rows_give_none():
    panels, _ = packed(operands(1)[1], 4)

    assert not product(np.zeros((2, 96), np.float32), panels).any()
    assert product(np.zeros((0, 96), np.float32), panels).shape == (0, OUTPUTS)


def our_products():
    x, weight = operands(7)
    return np.stack([product(x, packed(weight, bits)[0]) for bits in BITS])


@pytest.mark.parametrize("dot", DOTS)
def test_every_instruction_that_this_processor_has_gives_the_same_bits(dot):
    isa = replace(ISAS["avx512"] if HOST.has_amx else HOST, dot=dot)

    np.testing.assert_array_equal(sample_products(isa), our_products())


@pytest.mark.skipif(HOST.lanes < 16, reason="this processor has no narrower registers")
def test_they_give_the_same_bits_in_narrower_registers(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.integer_products", tmp_path / "out.npz"]
    environment = os.environ | {"SPECTRE_CPU_ISA": "avx2"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)

    with np.load(tmp_path / "out.npz") as theirs:
        for dot in DOTS:
            np.testing.assert_array_equal(theirs[dot], our_products(), dot)


@pytest.mark.parametrize("quantization", [Quantization.W8A8, Quantization.W4A8])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_logits_depend_on_neither_batch_nor_chunking_nor_threads(tmp_path, family, quantization):
    folder = write_checkpoint(tmp_path, **FAMILIES[family] | WHOLE_GROUPS)
    model = load(folder, CpuKernels(), quantization)
    alone = np.concatenate([logits_of(model, [tokens], chunk=1)[0] for tokens in RAGGED])
    exact = np.concatenate(logits_of(load(folder, CpuKernels()), RAGGED))

    for chunk in (5, 256):
        batched = logits_of(load(folder, CpuKernels(2), quantization), RAGGED, chunk, shuffle=1)
        np.testing.assert_array_equal(np.concatenate(batched), alone)
    least = 0.97 if quantization is Quantization.W8A8 else 0.7
    assert least < np.corrcoef(alone.ravel(), exact.ravel())[0, 1] < 1 - 1e-6


def test_sizes_that_are_not_whole_groups_are_served_as_int8(tmp_path):
    folder = write_checkpoint(tmp_path, **ODD_SIZES)
    ours, int8 = (
        logits_of(load(folder, CpuKernels(), each), RAGGED)[2]
        for each in (Quantization.W4A8, Quantization.INT8)
    )

    np.testing.assert_array_equal(ours, int8)
