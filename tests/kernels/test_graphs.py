"""A pass that is padded into a graph's buffers gives what it gives by itself."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spectre_ray.engine.setup import GPU_FREE_TOKENS
from spectre_ray.kernels.batch import Batch, Extent, Run
from spectre_ray.kernels.gpu.graphs import BUCKETS, Graphs
from spectre_ray.kernels.torch_backend import TorchKernels, upload
from tests.kernels.passes import load
from tests.support.gpu import DEVICE, FakeGpu, fast_ops

LARGEST = Extent(tokens=40, sequences=4, blocks=3, scored=40)


def recorded(forward, gpu):
    graphs = Graphs(forward, gpu, LARGEST)
    graphs.rehearse()
    graphs.record()
    return graphs


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny, TorchKernels(DEVICE, ops=fast_ops()))


def test_passes_of_every_size_leave_the_logits_and_the_cache_of_unpadded_ones(model):
    gpu, caches = FakeGpu(), [model.new_cache(12) for _ in range(2)]
    graphs, random = (
        recorded(partial(model.forward, cache=caches[0]), gpu),
        np.random.default_rng(0),
    )
    lengths = [0] * 4
    # Large before small, so that what a pass leaves in the buffers could show in the next.
    for counts in ([30, 3, 14, 1], [1], [5, 5, 5], [1, 1], [16], [1, 1, 1, 1], [2, 7], [1] * 3):
        runs = []
        for index, count in enumerate(counts):
            blocks = [index, index + 4, index + 8][: (lengths[index] + count - 1) // 32 + 1]
            runs.append(Run(random.integers(259, size=count).tolist(), lengths[index], blocks))
            lengths[index] += count
        batch = Batch.of(runs, scored=range(sum(counts))[::-2])

        torch.testing.assert_close(
            graphs(batch), model.forward(batch, caches[1]), atol=1e-4, rtol=0
        )

    assert gpu.replays == 8
    for padded, plain in zip(*caches, strict=True):
        torch.testing.assert_close(padded.keys, plain.keys, atol=1e-4, rtol=0)
        torch.testing.assert_close(padded.values, plain.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "runs",
    [
        [Run([5] * 49, 0, [0, 1])],
        [Run([5], 0, [block]) for block in range(5)],
        [Run([5], 0, [0, 1, 2, 3])],
    ],
    ids=["tokens", "sequences", "blocks"],
)
def test_a_pass_too_large_for_any_graph_runs_without_one(model, runs):
    gpu, forward = FakeGpu(), partial(model.forward, cache=model.new_cache(5))

    torch.testing.assert_close(recorded(forward, gpu)(Batch.of(runs)), forward(Batch.of(runs)))
    assert gpu.replays == 0


def test_a_pass_copies_only_as_much_of_its_block_tables_as_it_has(model, monkeypatch):
    forward, sent = partial(model.forward, cache=model.new_cache(3)), []
    graphs = Graphs(forward, FakeGpu(), LARGEST._replace(blocks=1000))
    graphs.rehearse()
    graphs.record()
    monkeypatch.setattr(
        "spectre_ray.kernels.gpu.graphs.upload",
        lambda device, flat: sent.append(len(flat)) or upload(device, flat),
    )
    batch = Batch.of([Run([5] * 33, 0, [2, 1]), Run([7], 0, [0])])

    torch.testing.assert_close(graphs(batch), forward(batch), atol=1e-4, rtol=0)
    assert sent[0] < 300


def test_padding_adds_little_to_a_pass_that_is_bound_by_arithmetic():
    assert max(b / (a + 1) for a, b in pairwise(BUCKETS) if a >= GPU_FREE_TOKENS) < 1.09


def test_rehearsing_writes_nothing_to_the_cache(model):
    cache = model.new_cache(1)
    recorded(partial(model.forward, cache=cache), FakeGpu())

    assert not any(layer.keys.any() or layer.values.any() for layer in cache)


def test_the_check_passes_a_rank_with_columns_past_the_vocabulary(model):
    cache = model.new_cache(3)

    def forward(batch):
        logits = model.forward(batch, cache)
        logits[:, -5:] = -torch.inf
        return logits

    recorded(forward, gpu := FakeGpu()).check(kv_blocks=3)

    assert gpu.replays == 7


def test_the_check_catches_a_graph_that_kept_the_tokens_it_was_recorded_with(model):
    cache, tokens = model.new_cache(3), {}

    def forward(batch):
        """Its tokens move to a new address between passes, which a replay cannot know."""
        tokens[batch.extent] = batch.tokens.clone() if is_live else tokens[batch.extent]
        return model.forward(batch._replace(tokens=tokens[batch.extent]), cache)

    graphs, is_live = Graphs(forward, FakeGpu(), LARGEST), True
    graphs.rehearse()
    is_live = False
    graphs.record()
    is_live, _kept = True, list(tokens.values())
    with pytest.raises(AssertionError, match="graph are off by"):
        graphs.check(kv_blocks=3)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a capture that breaks off may spoil the context")
def test_a_pass_that_waits_for_the_device_cannot_be_recorded(model):
    cache = model.new_cache(3)
    with pytest.raises(RuntimeError, match="a capture forbids"):
        recorded(lambda batch: model.forward(batch, cache) * int(batch.starts[0]), FakeGpu())


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 20)), min_size=1, max_size=5))
def test_a_flat_batch_reads_back_whole_and_aligned(runs):
    batch = Batch.of([Run(list(range(count)), start, [7, 3]) for start, count in runs])
    again = Batch.view(batch.flatten(batch.extent), batch.extent)

    for ours, theirs in zip(again, batch, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert not any(offset % 4 for offset in batch.extent.offsets)
