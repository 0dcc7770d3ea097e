"""Ranks that each hold a share compute what one rank does. Here they are threads."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Decoder
from spectre_ray.models.fields import ModelError
from spectre_ray.models.ranks import Ranks
from spectre_ray.models.weights import StoredWeights
from tests.kernels.passes import load, logits_of, random_tokens
from tests.support.adapters import pefts_logits, write_adapter
from tests.support.checkpoints import FAMILIES, write_checkpoint

SEQUENCES = [[*tokens, *range(259)[start::7]] for start, tokens in enumerate(random_tokens(9, 40))]


class Threads(Ranks):
    def __init__(self, index, table, barrier):
        self.index, self.count, self._table, self._barrier = index, len(table), table, barrier

    def all_reduce(self, x):
        return sum(self._gather(x))

    def _gather(self, x):
        self._table[self.index] = x
        self._barrier.wait()
        parts = list(self._table)
        self._barrier.wait()
        return parts


class CountedWeights(StoredWeights):
    values = 0

    def read(self, name, shape, part):
        self.values += math.prod(map(len, part))
        return super().read(name, shape, part)


def on_ranks(folder, count, backend, adapter=None):
    """The ranks' logits side by side, and the largest share of the weights that one read."""
    table, barrier = [None] * count, threading.Barrier(count, timeout=200)

    def run(index):
        checkpoint = Checkpoint(folder)
        weights, shape = CountedWeights(checkpoint), checkpoint.outline
        model = Decoder(shape, weights, backend(), 256, ranks=Threads(index, table, barrier))
        if adapter:
            bank, tokens = model.add_lora_slots(1, 4), SEQUENCES[0][:20]
            bank.install(1, bank.read(adapter).factors)
            return model.forward(Batch.of([Run(tokens, 0, [0], 1)]), model.new_cache(1)), 0
        return np.concatenate(
            logits_of(model, SEQUENCES, chunk=30)
        ), weights.values / shape.parameters

    with ThreadPoolExecutor(count) as pool:
        columns, shares = zip(*pool.map(run, range(count)), strict=True)
    logits, padding = np.split(np.concatenate(columns, axis=1), [259], axis=1)
    assert np.isneginf(padding).all()
    return logits, max(shares)


@pytest.mark.parametrize("backend", [CpuKernels, TorchKernels])
@pytest.mark.parametrize("count", [2, 4], ids=["two", "more than its KV heads"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_ranks_read_only_their_share_and_agree_with_one(tmp_path, family, count, backend):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=family == "qwen2", **FAMILIES[family])
    expected = np.concatenate(logits_of(load(folder, CpuKernels()), SEQUENCES))

    logits, share = on_ranks(folder, count, backend)

    np.testing.assert_allclose(logits, expected, atol=5e-4)
    assert share < 1.35 / count


def test_a_rank_may_be_left_with_none_of_the_vocabulary(tmp_path):
    folder = write_checkpoint(tmp_path, num_attention_heads=8, dtype=torch.float32)
    expected = np.concatenate(logits_of(load(folder, TorchKernels()), SEQUENCES))

    np.testing.assert_allclose(on_ranks(folder, 8, TorchKernels)[0], expected, atol=5e-4)


def test_heads_that_do_not_split_are_refused_with_the_counts_that_do(tmp_path):
    folder = write_checkpoint(
        tmp_path, hidden_size=96, num_attention_heads=12, num_key_value_heads=4
    )

    with pytest.raises(ModelError, match=r"do not split 3 ways; use 1, 2, 4, 12$"):
        Checkpoint(folder).outline.check_split(3)


@pytest.mark.parametrize(("count", "backend"), [(2, TorchKernels), (4, CpuKernels)])
def test_ranks_share_an_adapter_and_agree_with_peft(tiny, tmp_path, count, backend):
    logits, _ = on_ranks(tiny, count, backend, adapter := write_adapter(tiny, tmp_path))
    np.testing.assert_allclose(logits, pefts_logits(tiny, adapter, SEQUENCES[0][:20]), atol=5e-4)
