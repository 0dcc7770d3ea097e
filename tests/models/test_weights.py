"""FP8 checkpoints, and weights in another dtype."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre_ray.engine.loading import load_model
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.gpu import ops
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.weights import StoredWeights
from tests.kernels.passes import load, logits_of, random_tokens
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.gpu import FakeGpu, fast_ops, gpu_engine
from tests.support.memory_fleet import make_engine, make_request, plain

UP, SHAPE = "model.layers.1.mlp.up_proj.weight", (120, 64)
LAYOUTS = {  # the config, the scales' suffix, and the rows and columns under one scale
    "blocks": ({"quant_method": "fp8", "weight_block_size": [32, 48]}, "_scale_inv", (32, 48)),
    "rows": (
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
        "_scale",
        (1, 999),
    ),
    "blocks of compressed-tensors": (
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": {"weights": {"block_structure": [64, 48]}}},
        },
        "_scale",
        (64, 48),
    ),
    "blocks of 128": ({"quant_method": "fp8"}, "_scale_inv", (128, 128)),
    "tensor": ({"quant_method": "fp8"}, "_scale", (999, 999)),
}


def write_fp8(folder, layout, **shape):
    """Returns what its tensors stand for."""
    config, suffix, (height, width) = LAYOUTS[layout]
    path = write_checkpoint(folder, quantization_config=config, **shape) / "model.safetensors"
    stored, meant = {}, {}
    for name, weight in load_file(path).items():
        stored[name] = meant[name] = weight.clone()
        if "_proj.weight" in name:
            grid = -(-weight.shape[0] // height), -(-weight.shape[1] // width)
            scales = 0.01 + torch.rand(grid, generator=torch.Generator().manual_seed(0))
            each = scales.repeat_interleave(height, 0)[: len(weight)]
            each = each.repeat_interleave(width, 1)[:, : weight.shape[1]]
            stored[name] = (weight / each).to(torch.float8_e4m3fn)
            stored[name + suffix] = scales.squeeze() if layout == "tensor" else scales
            meant[name] = (stored[name].float() * each).bfloat16()
    save_file(stored, path)
    return meant


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_fp8_checkpoint_is_the_model_that_its_scales_make_it(tmp_path, layout):
    meant, sequences = write_fp8(tmp_path / "fp8", layout), random_tokens(20)
    save_file(meant, write_checkpoint(tmp_path / "wide") / "model.safetensors")

    fp8, wide = (
        logits_of(load(tmp_path / name, CpuKernels()), sequences) for name in ("fp8", "wide")
    )

    np.testing.assert_array_equal(fp8, wide)
    Checkpoint(tmp_path / "fp8").check_weights()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_ranks_part_need_not_begin_at_a_block(tmp_path, layout):
    meant = write_fp8(tmp_path, layout)
    part = StoredWeights(Checkpoint(tmp_path)).read(UP, SHAPE, (range(45, 90), range(40, 64)))

    assert torch.equal(part, meant[UP][45:90, 40:])


WIDE = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize(
    ("layout", "stays"),
    [("blocks of 128", True), ("rows", True), ("tensor", True), ("blocks", False)],
)
def test_on_a_gpu_that_has_fp8_the_weights_stay_so(tmp_path, family, layout, stays):
    write_fp8(tmp_path, layout, **FAMILIES[family] | WIDE | {"head_dim": 64})
    checkpoint, sequences = Checkpoint(tmp_path), random_tokens(20)
    kept, widened = (
        load_model(checkpoint, TorchKernels(fp8=fp8), max_positions=256, dtype="float32")
        for fp8 in (checkpoint.fp8, None)
    )

    np.testing.assert_allclose(logits_of(kept, sequences), logits_of(widened, sequences), atol=5e-3)
    matrices = [m for a, mlp in kept._layers for m in (a.qkv, a.output, mlp.gate_up, mlp.down)]
    assert {m.values.dtype.itemsize for m in matrices} == {1 if stays else 4}
    assert checkpoint.fp8 == (layout.startswith("blocks"), layout != "rows")


def test_a_ranks_part_stays_fp8_only_if_it_has_whole_blocks(tmp_path):
    meant = write_fp8(tmp_path, "blocks of 128", **WIDE)
    weights, part = StoredWeights(Checkpoint(tmp_path)), (range(64, 320), range(128, 256))
    values, scales = weights.read_fp8(UP, (512, 256), part)

    assert torch.equal((values.float() * scales).bfloat16(), meant[UP][64:320, 128:])
    assert weights.fp8_groups(UP, (range(64), range(64, 192))) == 0


@pytest.mark.parametrize("layout", ["blocks of 128", "tensor", "rows"])
def test_a_gpus_engine_serves_an_fp8_checkpoint(monkeypatch, tmp_path, layout):
    monkeypatch.setattr(ops, "TRITON", fast_ops())
    write_fp8(tmp_path, layout, **WIDE)
    request = make_request(0, 1, 30, logprobs=0, score_prompt=True)
    engine = gpu_engine(tmp_path, FakeGpu(), dtype=Dtype.BFLOAT16)

    ours, cpus = (
        [each.logprob for each in plain(each, request).scores[1:-1]]
        for each in (engine, make_engine(tmp_path))
    )
    assert engine.fallbacks == {}
    assert np.corrcoef(ours, cpus)[0, 1] > 0.9


def test_scales_that_are_missing_or_do_not_fit_are_named(tmp_path):
    def read():
        return StoredWeights(Checkpoint(tmp_path)).read(UP, SHAPE, tuple(map(range, SHAPE)))

    write_fp8(tmp_path, "blocks")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [16, 48]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        ModelError, match=f"{UP}_scale_inv has 4 scales for 120 values in blocks of 16"
    ):
        read()
    with pytest.raises(ModelError, match="in blocks of 16"):
        Checkpoint(tmp_path).check_weights()

    exponents = {f"{UP}_scale": torch.ones(1, dtype=torch.uint8)}
    save_file(
        {UP: torch.zeros(SHAPE).to(torch.float8_e4m3fn)} | exponents, tmp_path / "model.safetensors"
    )
    with pytest.raises(ModelError, match=f"{UP}_scale is U8"):
        read()

    save_file({UP: torch.zeros(SHAPE).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"lack {UP}_scale"):
        read()


@pytest.mark.parametrize(("dtype", "kept"), [(None, torch.bfloat16), ("float16", torch.float16)])
def test_weights_are_read_in_the_dtype_asked_for(tiny, dtype, kept):
    assert (
        StoredWeights(Checkpoint(tiny), dtype).read(UP, SHAPE, tuple(map(range, SHAPE))).dtype
        == kept
    )
