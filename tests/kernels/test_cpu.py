"""The CPU backend agrees with plain torch, and a row's logits depend only on its own tokens."""

import numpy as np
import pytest
import torch

from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.cpu.matmul import matmul
from spectre_ray.kernels.cpu.packing import Arena, pack, pack_int8, unpack_rows
from spectre_ray.kernels.cpu.threads import ThreadPool
from spectre_ray.kernels.interface import Mlp, Norm, Quantization
from spectre_ray.kernels.torch_backend import TorchKernels
from tests.kernels.passes import ODD_SIZES, load, logits_of, random_tokens
from tests.support.checkpoints import FAMILIES, write_checkpoint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = {
    "even": {},
    "odd": ODD_SIZES,
    "ungrouped": {"num_key_value_heads": 4, "head_dim": 64, "tie_word_embeddings": True},
    "narrow": {"hidden_size": 9, "intermediate_size": 3, "num_key_value_heads": 1, "head_dim": 2},
}
RAGGED = random_tokens(1, 31, 32, 33, 64, 65, 100, 7)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def odd(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("odd"), dtype=request.param, **ODD_SIZES)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_batches_across_block_boundaries_match_the_reference(tmp_path, dtype, shape):
    folder = write_checkpoint(tmp_path, dtype=dtype, **SHAPES[shape])
    expected = logits_of(load(folder, TorchKernels()), RAGGED)
    actual = logits_of(load(folder, CpuKernels()), RAGGED, chunk=21, shuffle=1)

    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=5e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_keep_every_bit_of_their_checkpoint(dtype):
    weight = torch.randn(75, 41, generator=torch.Generator().manual_seed(0)).to(dtype)
    panels, pool = pack(weight, Arena().take), ThreadPool(1)
    product = matmul(np.eye(41, dtype=np.float32), panels, pool.board)

    np.testing.assert_array_equal(product[:, :75], weight.float().T)
    np.testing.assert_array_equal(unpack_rows(panels, np.arange(75)), weight.float())


def test_a_weight_too_large_to_pack_at_once_keeps_its_rows_in_order():
    weight = torch.randn(2501, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()

    np.testing.assert_array_equal(
        unpack_rows(pack(weight, Arena().take), np.arange(2501)), weight.float()
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_an_int8_copy_matches_the_references_and_is_near_the_exact_model(tmp_path, shape):
    folder = write_checkpoint(tmp_path, **SHAPES[shape])
    expected = np.concatenate(logits_of(load(folder, TorchKernels(), Quantization.INT8), RAGGED))
    actual = logits_of(load(folder, CpuKernels(2), Quantization.INT8), RAGGED, chunk=21, shuffle=1)
    exact = logits_of(load(folder, CpuKernels()), RAGGED)

    np.testing.assert_allclose(np.concatenate(actual), expected, atol=5e-4)
    assert 1e-3 < np.abs(np.concatenate(exact) - expected).mean() < 0.2


@pytest.mark.parametrize("size", [(75, 41), (2501, 1024)], ids=["small", "packed in parts"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_int8_weights_are_within_half_a_step_of_their_own_row(dtype, size):
    weight = torch.randn(size, generator=torch.Generator().manual_seed(0))
    weight = (weight * torch.logspace(-3, 2, len(weight))[:, None]).to(dtype)
    weight[3] = 0
    panels, exact, pool = pack_int8(weight, Arena().take), weight.float().numpy(), ThreadPool(1)
    rounded = unpack_rows(panels, np.arange(len(weight)))
    product = matmul(np.eye(15, size[1], dtype=np.float32), panels, pool.board)

    assert (np.abs(rounded - exact).max(1) <= np.abs(exact).max(1) / 127 * 0.501).all()
    np.testing.assert_array_equal(product[:, : len(weight)], rounded.T[:15])


def test_the_gate_saturates_on_huge_activations():
    gates = torch.tensor([-1e4, -100, -61, -1, 0, 1, 61, 100, 1e4])

    def mlp(kernels, x):
        gate_up = kernels.matrix(torch.cat([gates, torch.ones(9)]).diag().reshape(18, 2, 9).sum(1))
        norm = Norm(kernels.constant(torch.ones(9)), 0.0)
        return kernels.mlp(x, Mlp(norm, gate_up, kernels.matrix(torch.eye(9))))

    actual = mlp(CpuKernels(), np.ones((1, 9), np.float32))
    expected = mlp(TorchKernels(), torch.ones(1, 9))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-20)


def test_logits_do_not_depend_on_the_batch_or_on_which_blocks_hold_the_kv(odd):
    model = load(odd, CpuKernels())

    for tokens, batched in zip(RAGGED, logits_of(model, RAGGED, shuffle=1), strict=True):
        np.testing.assert_array_equal(batched, logits_of(model, [tokens])[0])


def test_logits_do_not_depend_on_the_chunking(odd):
    model, sequences = load(odd, CpuKernels()), random_tokens(100)
    whole = logits_of(model, sequences)

    for chunk in [*range(1, 15), 31, 32, 33]:
        np.testing.assert_array_equal(logits_of(model, sequences, chunk), whole)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_familys_logits_depend_on_the_batch_the_chunking_or_the_threads(tmp_path, family):
    folder = write_checkpoint(tmp_path, **FAMILIES[family])
    model = load(folder, CpuKernels())
    alone = np.concatenate([logits_of(model, [tokens], chunk=1)[0] for tokens in RAGGED])

    for chunk in (5, 256):
        batched = logits_of(load(folder, CpuKernels(2)), RAGGED, chunk, shuffle=1)
        np.testing.assert_array_equal(np.concatenate(batched), alone)


@pytest.mark.parametrize("threads", [2, 3])
def test_logits_do_not_depend_on_the_thread_count(odd, threads):
    alone = logits_of(load(odd, CpuKernels(1)), RAGGED, chunk=9)
    shared = logits_of(load(odd, CpuKernels(threads)), RAGGED, chunk=9)

    np.testing.assert_array_equal(np.concatenate(shared), np.concatenate(alone))


def test_logits_do_not_depend_on_what_a_block_held_before(tiny):
    model = load(tiny, CpuKernels())
    (tokens,) = random_tokens(40)
    cache = model.new_cache(2)
    for layer in cache:
        layer.keys[:] = layer.values[:] = np.nan
    batch = Batch.of([Run(tokens, 0, [1, 0])])

    np.testing.assert_array_equal(model.forward(batch, cache), logits_of(model, [tokens])[0])
