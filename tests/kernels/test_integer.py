"""The products of `w8a8` and `w4a8`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.cpu.integer_matmul import pack_grouped, unpack_grouped
from spectre_ray.kernels.cpu.matmul import matmul
from spectre_ray.kernels.cpu.packing import Arena
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.interface import Quantization
from spectre_ray.kernels.isa import HOST, Dot
from tests.kernels.passes import ODD_SIZES, load, logits_of, random_tokens
from tests.support.checkpoints import FAMILIES, write_checkpoint

WHOLE_GROUPS = {"intermediate_size": 128, "moe_intermediate_size": 32}
RAGGED = random_tokens(1, 33, 100, 7)


def operands(rows, outputs=75, inputs=96):
    """With sizes that differ from group to group, and the extremes that could overflow a sum."""
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((count, inputs), np.float32)
        * np.float32(10) ** random.integers(-2, 3, (count, inputs // 32)).repeat(32, 1).astype("f")
        for count in (rows, outputs)
    )
    x[0], weight[0], weight[1], weight[2], weight[1, ::32] = 5, 3, 3, 0, -3.001
    return x, weight


def packed(weight, bits):
    panels = pack_grouped(torch.from_numpy(weight), Arena().take, bits)
    return panels, unpack_grouped(panels, np.arange(len(weight), dtype=np.int32))


def product(x, panels, threads=1):
    pool = ThreadPool(threads)
    return matmul(x, panels, pool.board)[:, :75]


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
    assert product(np.zeros((0, 96), np.float32), panels).shape == (0, 75)


def sample_products():
    x, weight = operands(7)
    return np.stack([product(x, packed(weight, bits)[0]) for bits in (8, 4)])


@pytest.mark.parametrize(
    ("isa", "dot"),
    [
        (isa, dot)
        for isa in ("avx512", "avx2")
        for dot in list(Dot)[list(Dot).index(HOST.dot) :]
        if (isa, dot) != (HOST.name, HOST.dot) and HOST.name in (isa, "avx512", "amx")
    ],
)
def test_every_instruction_that_this_processor_has_gives_the_same_bits(
    isa, dot, tmp_path, pytestconfig
):
    command = [sys.executable, "-m", "tests.kernels.test_integer", tmp_path / "out.npy"]
    environment = os.environ | {"SPECTRE_CPU_ISA": isa, "SPECTRE_CPU_DOT": dot}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)

    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), sample_products())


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


if __name__ == "__main__":
    np.save(sys.argv[1], sample_products())
