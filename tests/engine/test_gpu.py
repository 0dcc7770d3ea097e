"""A GPU's engine: its answers, its waits, its KV pool, and what it does when a kernel is wrong."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from spectre_ray.engine.concluding import conclude
from spectre_ray.engine.gpu_concluding import conclude_on_gpu
from torch.overrides import TorchFunctionMode

from spectre_ray.engine.gpu_loading import kv_room
from spectre_ray.engine.plan import Draft, Pick, Proposal, Row
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.setup import Dtype, gpu_working_bytes
from spectre_ray.kernels.gpu import ops
from spectre_ray.kernels.gpu.device import Memory
from spectre_ray.kernels.reference import REFERENCE
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.engine.driving import advance, answers
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.gpu import DEVICE, GIB, FakeGpu, gpu_engine
from tests.support.memory_fleet import make_engine, make_request

SAMPLINGS = [
    Sampling(),
    Sampling(0.9, seed=1),
    Sampling(1.5, top_k=3, seed=2),
    Sampling(1.5, top_p=0.3, seed=3),
    Sampling(1.5, top_p=0, seed=3),
    Sampling(1.5, min_p=0.5, seed=4),
    Sampling(2.0, top_k=9, top_p=0.6, min_p=0.05, seed=5),
    Sampling(1.0, top_k=10**6, seed=6),
    Sampling(logit_bias={7: 100}),
    Sampling(min_tokens=50, end_tokens=frozenset(range(200))),
]


@pytest.fixture
def reference_kernels(monkeypatch):
    """Where the test is not of Triton, whose interpreter is slow."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(ops, "TRITON", REFERENCE)


class HostReads(TorchFunctionMode):
    """Lists the calls that would make the host wait for a GPU, between a pass and its wait."""

    def __init__(self, gpu):
        super().__init__()
        self.calls, self.waits_so_far, self._gpu = [], gpu.waits, gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, index = function.__name__, arguments[1] if len(arguments) > 1 else None
        is_masked = name.endswith("etitem__") and getattr(index, "dtype", None) == torch.bool
        is_read = name in ("tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__float__")
        is_ours = "spectre_ray" in sys._getframe(1).f_globals["__name__"]  # not the interpreter's
        if (is_masked or is_read) and is_ours and self._gpu.waits == self.waits_so_far:
            self.calls.append(name)
        return function(*arguments, **options or {})


def test_the_reads_of_a_stand_in_are_noticed(monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, ops.__name__, None)
    engine = gpu_engine(tiny, gpu := FakeGpu())
    engine.add(make_request())

    with HostReads(gpu) as reads:
        advance(engine)

    assert {"tolist", "__getitem__"} <= set(reads.calls)


def test_triton_and_graphs_give_a_cpus_answer_with_one_wait_a_pass(tmp_path):
    shape = FAMILIES["qwen3_moe"] | {
        "num_hidden_layers": 2,
        "num_experts": 3,
        "num_key_value_heads": 1,
    }
    folder, gpu = write_checkpoint(tmp_path, **shape), FakeGpu()
    request = make_request(0, 7, 13, sampling=Sampling(0.8, top_p=0.9, seed=3))
    expected, engine = answers(make_engine(folder), request)["r0"].tokens, gpu_engine(folder, gpu)
    gpu.replays, plans = 0, []

    def draft(generation):  # one right and one wrong
        return Draft([expected[generation.usage.completion_tokens], 0])

    def watch(plan):
        plans.append(plan)
        reads.waits_so_far = gpu.waits

    with HostReads(gpu) as reads:
        answer = answers(engine, request, draft=draft, watch=watch)["r0"]

    assert engine.fallbacks == {}
    assert answer.tokens == expected
    assert 0 < answer.usage.accepted < answer.usage.drafted
    assert (gpu.waits, gpu.replays, reads.calls) == (len(plans), len(plans) - 1, [])


def test_rows_that_all_have_a_top_k_are_cut_as_on_the_host():
    samplings = [Sampling(3.0, 0.8, top_k, seed) for top_k in (2, 20) for seed in range(20)]
    plan = [Row("r", 0, [1], [0], Pick(sampling, 9)) for sampling in samplings]
    logits = np.random.default_rng(0).standard_normal((len(plan), 259), np.float32)

    on_gpu = conclude_on_gpu(FakeGpu(), REFERENCE, plan, torch.tensor(logits, device=DEVICE))

    assert on_gpu == conclude(plan, logits)


@pytest.mark.parametrize("operations", [ops.TRITON, REFERENCE], ids=["triton", "reference"])
def test_every_kind_of_row_is_concluded_as_on_the_host(operations):
    row = partial(Row, "r", 0, [1], [0])
    plan = [Row("prefill", 0, [1, 2], [0], None), row(Pick(Sampling(), 9), logprobs=2)]
    plan += [row(Pick(sampling, 9, Draft([0, 0, 0]))) for sampling in SAMPLINGS]
    plan += [row(Pick(sampling, 9, with_confidence=True)) for sampling in SAMPLINGS]
    plan += [row(Pick(SAMPLINGS[1], 9, Draft([3], [Proposal([3], [1.0])])))]
    plan += [row(Pick(SAMPLINGS[1], 9, propose=True)), row(Pick(Sampling(), 9, masks=[b"\x10"]))]
    logits = np.random.default_rng(0).standard_normal((55, 259), np.float32)
    logits[:, 0] += 4.0  # so that drafts of it are accepted and rejected

    expected = conclude(plan, logits)
    actual = conclude_on_gpu(FakeGpu(), operations, plan, torch.tensor(logits, device=DEVICE))

    assert {len(outcome.tokens) for outcome in expected} >= {0, 1, 2, 4}
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.scores, ours.proposal) == (
            theirs.tokens,
            theirs.scores,
            theirs.proposal,
        )
        assert (ours.confidence or 0) == pytest.approx(theirs.confidence or 0, rel=1e-3)


def wrong(*arguments):
    return REFERENCE.attend(*arguments) * 1.01


def uncompilable(*arguments):
    raise RuntimeError("out of\nregisters")


def uncaching(qkv, heads, cache, batch):
    return REFERENCE.rotate_and_cache(qkv, heads, cache, batch._replace(slots=batch.slots * 0 - 1))


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize(
    ("name", "kernel", "cause", "has_graphs"),
    [
        ("attend", wrong, "not close", False),
        ("rotate_and_cache", uncaching, "not close", False),
        ("gate", uncompilable, "RuntimeError: out of registers", True),
    ],
)
def test_a_faulty_kernel_is_replaced_and_reported(
    monkeypatch, caplog, tiny, name, kernel, cause, has_graphs
):
    monkeypatch.setattr(ops, "TRITON", ops.TRITON._replace(**{name: kernel}))
    engine, request = gpu_engine(tiny, FakeGpu()), make_request(max_tokens=8)

    assert cause in engine.fallbacks[name]
    assert engine.fallbacks.keys() == ({name} if has_graphs else {name, "graphs"})
    assert f"plain torch in place of {name}" in caplog.text
    assert answers(engine, request)["r0"].tokens == answers(make_engine(tiny), request)["r0"].tokens


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize(
    "record", [uncompilable, lambda work: lambda: None], ids=["fails", "is idle"]
)
def test_a_faulty_graph_is_not_used(tiny, record):
    gpu, request = FakeGpu(), make_request(max_tokens=8)
    gpu.recorder = lambda: record
    engine = gpu_engine(tiny, gpu)

    assert engine.fallbacks.keys() == {"graphs"}
    assert answers(engine, request)["r0"].tokens == answers(make_engine(tiny), request)["r0"].tokens


def test_without_triton_everything_falls_back(monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, ops.__name__, None)
    engine = gpu_engine(tiny, FakeGpu())
    engine.add(make_request())

    assert engine.fallbacks.keys() == {*REFERENCE._fields, "graphs"}
    assert advance(engine)[1][0].tokens


@pytest.mark.usefixtures("reference_kernels")
def test_an_operator_can_ban_a_kernel_by_name(monkeypatch, tiny):
    monkeypatch.setenv("SPECTRE_TORCH_PATH", "pick, graphs")
    assert gpu_engine(tiny, FakeGpu()).fallbacks.keys() == {"pick", "graphs"}

    monkeypatch.setenv("SPECTRE_TORCH_PATH", "atend")
    with pytest.raises(ValueError, match=r"has 'atend'; use .*attend"):
        gpu_engine(tiny, FakeGpu())


@pytest.mark.usefixtures("reference_kernels")
def test_the_pool_is_what_fits_and_too_little_is_refused(tiny):
    working, block_bytes = gpu_working_bytes(Checkpoint(tiny).outline, Dtype.FLOAT32, 8), 32 * 512
    held = kv_room(Memory(GIB, GIB, 0), 1) - working - 5 * block_bytes - 100
    gpu = FakeGpu(Memory(GIB, GIB - held, held))

    assert gpu_engine(tiny, gpu).pool.size == 5
    assert gpu_engine(tiny, gpu, kv_blocks=3).pool.size == 3
    with pytest.raises(ModelError, match="room for 160 tokens of KV, and it needs 192"):
        gpu_engine(tiny, gpu, fewest_kv_blocks=6)


@pytest.mark.parametrize(
    ("free", "held", "share", "room"),
    [(900, 100, 1, 820), (900, 100, 0.25, 130), (300, 100, 0.25, 130), (50, 100, 0.25, 40)],
)
def test_a_replica_keeps_to_its_share_and_to_what_its_neighbours_leave(free, held, share, room):
    assert kv_room(Memory(1000, free, held), share) == pytest.approx(room, abs=1)
