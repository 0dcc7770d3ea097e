"""What a GPU's engine does when a kernel or a graph is wrong."""

import sys

import pytest
import torch

from spectre_ray.engine import gpu_loading
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.gpu import library, ops
from spectre_ray.kernels.interface import Fp8Scheme
from spectre_ray.kernels.reference import REFERENCE
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.gpu import DEVICE, FakeGpu, gpu_engine
from tests.support.memory_fleet import make_engine, make_request, plain

pytestmark = pytest.mark.usefixtures("reference_kernels")

REQUEST = make_request(max_tokens=8)


def wrong(*arguments):
    return REFERENCE.attend(*arguments) * 1.2


def uncompilable(*arguments):
    raise RuntimeError("out of\nregisters")


def uncaching(qkv, heads, cache, batch):
    return REFERENCE.rotate_and_cache(qkv, heads, cache, batch._replace(slots=batch.slots * 0 - 1))


def break_kernel(monkeypatch, name, kernel):
    monkeypatch.setattr(ops, "TRITON", ops.TRITON._replace(**{name: kernel}))


@pytest.mark.parametrize("name", ["gate", "normalise"])
def test_plain_torch_replaces_a_faulty_kernel_where_it_is_nearly_as_fast(
    monkeypatch, caplog, tiny, name
):
    break_kernel(monkeypatch, name, uncompilable)
    engine = gpu_engine(tiny, FakeGpu())

    instead = "plain torch, because Triton failed (RuntimeError: out of registers)"
    assert engine.fallbacks == {name: instead}
    assert f"In place of {name}: {instead}" in caplog.text
    assert plain(engine, REQUEST).tokens == plain(make_engine(tiny), REQUEST).tokens


@pytest.mark.parametrize(
    ("name", "kernel", "cause", "lost"),
    [
        ("attend", wrong, "not close", {"graphs"}),
        ("rotate_and_cache", uncaching, "not close", {"graphs"}),
        ("penalise", uncompilable, "out of registers", set()),
        ("pick", uncompilable, "out of registers", set()),
    ],
)
def test_a_replica_that_would_be_slow_starts_only_if_that_is_allowed(
    monkeypatch, tiny, name, kernel, cause, lost
):
    break_kernel(monkeypatch, name, kernel)
    with pytest.raises(ModelError, match=f"many times slower.*{name}.*{cause}.*allow_slow_kernels"):
        gpu_engine(tiny, FakeGpu())

    engine = gpu_engine(tiny, FakeGpu(), allow_slow_kernels=True)

    assert engine.fallbacks.keys() == {name, *lost}
    assert plain(engine, REQUEST).tokens == plain(make_engine(tiny), REQUEST).tokens


def test_a_large_model_goes_on_without_graphs(monkeypatch, tiny):
    monkeypatch.setattr(gpu_loading, "_HEAVY_LAYER_BYTES", 1)
    gpu = FakeGpu()
    gpu.recorder = lambda: uncompilable

    assert gpu_engine(tiny, gpu).fallbacks.keys() == {"graphs"}


def test_torchs_attention_takes_over_and_only_a_small_model_misses_its_graphs(monkeypatch, tiny):
    expected = plain(gpu_engine(tiny, FakeGpu(), dtype=Dtype.FLOAT16), REQUEST).tokens
    break_kernel(monkeypatch, "attend", wrong)
    with pytest.raises(ModelError, match="In place of graphs"):
        gpu_engine(tiny, FakeGpu(), dtype=Dtype.FLOAT16)

    monkeypatch.setattr(gpu_loading, "_HEAVY_LAYER_BYTES", 1)
    engine = gpu_engine(tiny, FakeGpu(), dtype=Dtype.FLOAT16)

    assert engine.fallbacks.keys() == {"attend", "graphs"}
    assert engine.fallbacks["attend"].startswith("torch's FlashAttention, because")
    assert plain(engine, REQUEST).tokens == expected


def test_if_torchs_attention_is_wrong_ours_takes_prompts_too(monkeypatch, tiny):
    monkeypatch.setattr(library, "flash_attention", lambda queries, *_: queries)
    fallbacks = gpu_engine(tiny, FakeGpu(), dtype=Dtype.FLOAT16).fallbacks

    assert fallbacks.keys() == {"attend"}
    assert fallbacks["attend"].startswith("Triton, because torch's FlashAttention with Triton")


@pytest.mark.parametrize("has_groups", [True, False], ids=["Hopper", "Ada or Blackwell"])
def test_torchs_fp8_product_is_asked_for_blocks_only_where_it_has_them(
    monkeypatch, tiny, has_groups
):
    monkeypatch.setattr(Checkpoint, "fp8", Fp8Scheme(is_grouped=True, rounds_activations=True))
    break_kernel(monkeypatch, "fp8_linear", uncompilable)
    if not (gpu := FakeGpu()).has_fp8:
        pytest.skip("this GPU has no FP8")
    gpu.has_fp8_groups = has_groups

    fallbacks = gpu_engine(tiny, gpu).fallbacks

    assert [how.split(",")[0] for how in fallbacks.values()] == ["Triton"] * has_groups


def test_experts_go_on_with_torchs_grouped_product_and_keep_their_graphs(monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path, **FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 32})
    break_kernel(monkeypatch, "mix_experts", uncompilable)
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch's grouped product waits for this GPU")
    dtype = Dtype.BFLOAT16 if DEVICE.type == "cuda" else Dtype.FLOAT32
    engine = gpu_engine(folder, FakeGpu(), dtype=dtype)

    assert engine.fallbacks.keys() == {"mix_experts"}
    assert engine.fallbacks["mix_experts"].startswith("torch's grouped product")
    assert plain(engine, REQUEST).tokens[:2] == plain(make_engine(folder), REQUEST).tokens[:2]


@pytest.mark.parametrize(
    "record", [uncompilable, lambda work: lambda: None], ids=["fails", "is idle"]
)
def test_a_faulty_graph_is_not_used(tiny, record):
    gpu = FakeGpu()
    gpu.recorder = lambda: record
    with pytest.raises(ModelError, match="In place of graphs"):
        gpu_engine(tiny, gpu)

    engine = gpu_engine(tiny, gpu, allow_slow_kernels=True)

    assert engine.fallbacks.keys() == {"graphs"}
    assert plain(engine, REQUEST).tokens == plain(make_engine(tiny), REQUEST).tokens


def test_without_triton_only_what_the_model_uses_falls_back(monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, ops.__name__, None)
    engine = gpu_engine(tiny, FakeGpu(), allow_slow_kernels=True)

    used = {"normalise", "gate", "rotate_and_cache", "attend", "penalise", "pick", "graphs"}
    assert engine.fallbacks.keys() == used
    assert plain(engine, make_request(max_tokens=1)).tokens


def test_an_operator_who_bans_a_kernel_by_name_has_allowed_what_follows(monkeypatch, tiny):
    monkeypatch.setenv("SPECTRE_TORCH_PATH", "pick, attend")
    assert gpu_engine(tiny, FakeGpu()).fallbacks.keys() == {"pick", "attend", "graphs"}

    monkeypatch.setenv("SPECTRE_TORCH_PATH", "atend")
    with pytest.raises(ValueError, match=r"has 'atend'; use .*attend"):
        gpu_engine(tiny, FakeGpu())
