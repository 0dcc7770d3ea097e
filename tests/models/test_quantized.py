"""A 4-bit or 8-bit checkpoint is the model that its steps and scales stand for."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.request import Request
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.cpu.quantized_matmul import QuantizedPanels
from spectre_ray.kernels.interface import Quantization
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.weight_bytes import cpu_bytes
from spectre_ray.models.weights import StoredWeights
from tests.engine.driving import answers
from tests.kernels.passes import load, logits_of, random_tokens
from tests.models.test_checkpoint import assert_refused
from tests.models.test_ranks import SEQUENCES, on_ranks
from tests.support.checkpoints import FAMILIES, update_json, write_checkpoint
from tests.support.memory_fleet import make_engine
from tests.support.quantized import Awq, Compressed, Gptq, quantize

GROUPED = {"num_bits": 4, "group_size": 32}
FORMS = {
    "packed": Compressed(**GROUPED),
    "packed, with zero points": Compressed(**GROUPED, symmetric=False),
    "packed, 8 bits by channel": Compressed(num_bits=8, strategy="channel", symmetric=False),
    "packed, one scale": Compressed(num_bits=4, strategy="tensor", symmetric=False),
    "bytes": Compressed("int-quantized", num_bits=8, strategy="channel"),
    "bytes of 4 bits, ordered": Compressed("int-quantized", True, **GROUPED, symmetric=False),
    "awq": Awq(),
    "gptq": Gptq(),
    "gptq, 8 bits by channel": Gptq(8, -1),
    "gptq, a short last group": Gptq(group_size=48),
    "gptq v2, ordered": Gptq(checkpoint_format="gptq_v2", desc_act=True),
    "gptq, mixed": Gptq(dynamic={"down_proj|v_proj": {"bits": 8, "group_size": 64}}),
}
SIZES = {"intermediate_size": 128, "moe_intermediate_size": 64}
DOWN = "model.layers.1.mlp.down_proj"


def write_pair(folder, form, modules="_proj", **shape):
    """A quantised checkpoint, and an fp32 one of its dequantised weights."""
    packed = write_checkpoint(folder / "packed", **shape | SIZES)
    wide = write_checkpoint(folder / "wide", dtype=torch.float32, **shape | SIZES)
    meant = quantize(packed, form, modules)
    save_file({n: t.contiguous() for n, t in meant.items()}, wide / "model.safetensors")
    return packed, wide


def all_logits(folder, kernels, **options):
    return np.concatenate(logits_of(load(folder, kernels), SEQUENCES, **options))


def matrices_of(model):
    layers = [m for a, mlp in model._layers for m in (a.qkv, a.output, mlp.gate_up, mlp.down)]
    return [*layers, model._embedding, model._head]


@pytest.mark.parametrize("form", FORMS)
def test_each_format_is_read_exactly_as_a_whole_and_in_a_ranks_part(tmp_path, form):
    packed, wide = write_pair(tmp_path, FORMS[form], **FAMILIES["qwen2"])
    part = f"{DOWN}.weight", (64, 128), (range(11, 45), range(43, 86))

    Checkpoint(packed).check_weights()
    assert torch.equal(*(StoredWeights(Checkpoint(each)).read(*part) for each in (packed, wide)))
    np.testing.assert_array_equal(*(all_logits(each, TorchKernels()) for each in (packed, wide)))


@pytest.mark.parametrize("form", ["packed, with zero points", "awq"])
def test_on_a_cpu_it_stays_packed_and_gives_the_bits_of_its_dequantised_weights(tmp_path, form):
    packed, wide = write_pair(tmp_path, FORMS[form], "_proj|embed|head", vocab_size=264)
    expected = all_logits(wide, CpuKernels())

    assert {type(each) for each in matrices_of(load(packed, CpuKernels()))} == {QuantizedPanels}
    for threads, chunk in ((1, 1), (2, 2), (2, 256)):
        np.testing.assert_array_equal(
            all_logits(packed, CpuKernels(threads), chunk=chunk), expected
        )


def test_it_gives_the_greedy_tokens_of_transformers_reading_the_same_folder(tmp_path):
    packed, _ = write_pair(tmp_path, FORMS["packed, with zero points"], "_proj|head")
    [prompt] = random_tokens(12)
    theirs = AutoModelForCausalLM.from_pretrained(packed, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30)

    answer = answers(make_engine(packed), Request("a", prompt, max_tokens=30))["a"]

    assert answer.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_and_experts_keep_an_activation_order(tmp_path, ranks):
    packed, wide = write_pair(tmp_path, FORMS["gptq v2, ordered"], **FAMILIES["qwen3_moe"])

    actual, _ = on_ranks(packed, ranks, CpuKernels)

    np.testing.assert_allclose(actual, all_logits(wide, TorchKernels()), atol=2e-4)


def test_ranks_split_a_quantised_table(tmp_path):
    packed, wide = write_pair(tmp_path, FORMS["packed"], "_proj|embed", tie_word_embeddings=True)

    actual, _ = on_ranks(packed, 2, CpuKernels)

    np.testing.assert_allclose(actual, all_logits(wide, TorchKernels()), atol=2e-4)


def test_parts_that_cannot_be_stacked_are_widened_exactly(tmp_path):
    ignored = r"^(?!.*(k_proj|o_proj|experts\.[03]\.|layers\.1\.mlp)).*(_proj|gate)$"
    packed, wide = write_pair(tmp_path, FORMS["packed"], ignored, **FAMILIES["qwen3_moe"])
    ours, expected = (matrices_of(load(each, CpuKernels())) for each in (packed, wide))

    for index in (0, 2, 3):  # the first layer's qkv and its experts
        np.testing.assert_array_equal(ours[index], expected[index])
    np.testing.assert_array_equal(*(all_logits(each, TorchKernels()) for each in (packed, wide)))


def test_parts_with_orders_of_their_own_are_not_stacked_as_one(tmp_path):
    packed, _ = write_pair(tmp_path, FORMS["gptq v2, ordered"])
    rewrite(packed, **{"model.layers.0.self_attn.k_proj.g_idx": torch.arange(64).int() % 2})
    qkvs = matrices_of(load(packed, CpuKernels()))[:8:4]

    assert [isinstance(each, QuantizedPanels) for each in qkvs] == [False, True]


def test_rounding_the_activations_is_a_choice_that_keeps_the_steps(tmp_path):
    packed, _ = write_pair(tmp_path, FORMS["awq"], "_proj|embed|head", vocab_size=264)
    exact, rounding = load(packed, CpuKernels()), load(packed, CpuKernels(), Quantization.W4A8)
    logits = [np.concatenate(logits_of(each, SEQUENCES)).ravel() for each in (exact, rounding)]

    assert 0.99 < np.corrcoef(*logits)[0, 1] < 1 - 1e-7
    for one, other in zip(matrices_of(exact), matrices_of(rounding), strict=True):
        np.testing.assert_array_equal(one.steps, other.steps)


def footprint(folder, gpus=0, **keys):
    model = {"name": "a", "source": str(folder)} | keys
    return survey(FleetConfig.parse({"models": [model]}), gpus)[0]


@pytest.mark.parametrize(
    ("form", "modules", "keys"),
    [
        ("packed", "_proj", {}),
        ("packed", "_proj|head", {"dtype": "float32"}),
        ("packed", "[qo]_proj|mlp", {}),
        ("awq", "_proj", {"quantization": "w4a8"}),
        ("bytes", "_proj", {"quantization": "w4a8"}),
        ("bytes", "_proj", {"quantization": "int8"}),
        ("gptq, a short last group", "_proj", {}),
        ("gptq, mixed", "_proj", {}),
    ],
)
def test_sizing_counts_the_bytes_that_a_cpu_holds(tmp_path, form, modules, keys):
    packed, _ = write_pair(tmp_path, FORMS[form], modules, vocab_size=288, hidden_size=256)
    rounding = Quantization(keys.get("quantization", "none"))
    model = load_model(
        Checkpoint(packed), CpuKernels(), rounding, max_positions=8, dtype=keys.get("dtype")
    )
    arrays = [m[:3] if isinstance(m, QuantizedPanels) else [m] for m in matrices_of(model)]

    held = sum(array.nbytes for each in arrays for array in each)
    assert footprint(packed, **keys).rank_weight_bytes == pytest.approx(held, rel=0.01)


def test_a_gpu_widens_it_and_is_sized_for_that(tmp_path):
    packed, _ = write_pair(tmp_path, FORMS["gptq"])
    model = load(packed, TorchKernels(dtype=torch.bfloat16))

    held = sum(matrix.values.nbytes for matrix in matrices_of(model))
    assert footprint(packed, gpus=1).rank_weight_bytes == held


def test_it_is_sized_alike_before_its_weights_are_downloaded(tmp_path):
    packed, _ = write_pair(tmp_path, FORMS["awq"])
    count = partial(cpu_bytes, itemsize=None, rounding=Quantization.NONE, ranks=1)
    expected = count(Checkpoint(packed))
    index = {"weight_map": dict.fromkeys(Checkpoint(packed).tensors, "model-0.safetensors")}
    update_json(packed / "model.safetensors.index.json", **index)
    (packed / "model.safetensors").unlink()
    listed = Checkpoint(packed, "0" * 40, frozenset({"model-0.safetensors"}))

    listed.check_weights()
    assert count(listed) == expected


def weights_of(**settings):
    return {"config_groups": {"group_0": {"weights": GROUPED | settings}}}


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("packed", {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("packed", {"transform_config": {"config_groups": 1}}, "transform_config"),
        ("packed", {"config_groups": {}}, "no weights in its config_groups"),
        ("packed", weights_of(num_bits=3), "num_bits 3"),
        ("packed", weights_of(type="float"), "type 'float'"),
        ("packed", weights_of(strategy="block"), "strategy 'block'"),
        ("packed", weights_of(group_size="32"), "group_size '32'"),
        ("packed", weights_of(group_size=16), r"weight_scale is BF16 of shape \(\d+, 2\).*, 4\)"),
        ("packed", weights_of(num_bits=8), "weight_packed is I32 of shape"),
        ("packed", weights_of(symmetric=False), "lack .*weight_zero_point"),
        ("awq", {"version": "gemv"}, "AWQ with version 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"quant_method": "gptq"}, "qweight is I32 of shape"),
        ("gptq", {"bits": 3}, "GPTQ with bits 3"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 2}}}, "GPTQ with bits 2"),
        ("gptq", {"checkpoint_format": "marlin"}, "format 'marlin'"),
        ("gptq", {"adapter": {"name": "lora"}}, "GPTQ with adapter"),
        ("gptq", None, "qweight, but no quantization_config"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(tmp_path, form, change, cause):
    quantize(write_checkpoint(tmp_path, **SIZES), FORMS[form])
    update_json(
        tmp_path / "config.json", quantization_config=change and FORMS[form].config | change
    )

    assert_refused(tmp_path, cause)


def rewrite(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("form", "suffix", "tensor", "cause"),
    [
        ("gptq", "scales", None, "lack .*down_proj.scales"),
        ("awq", "qzeros", None, "lack .*down_proj.qzeros"),
        ("gptq", "g_idx", torch.arange(128).int(), "g_idx names groups outside 0 to 3"),
        (
            "bytes of 4 bits, ordered",
            "weight",
            torch.full((64, 128), 8).char(),
            "beyond the 4 bits",
        ),
    ],
)
def test_a_part_that_is_missing_or_out_of_range_is_named(tmp_path, form, suffix, tensor, cause):
    quantize(write_checkpoint(tmp_path, **SIZES), FORMS[form])
    rewrite(tmp_path, **{f"{DOWN}.{suffix}": tensor})

    with pytest.raises(ModelError, match=cause):
        load(tmp_path, TorchKernels())
