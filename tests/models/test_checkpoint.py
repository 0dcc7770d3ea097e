"""Finding a checkpoint, and refusing one that cannot be served."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import non_native_setting
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.tensors import needed_tensors
from tests.kernels.passes import load
from tests.support.checkpoints import FAMILIES, update_json, write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def assert_refused(folder, cause):
    """Both by the check, which loads nothing, and by loading."""
    with pytest.raises(ModelError, match=cause):
        Checkpoint(folder).check_weights()
    with pytest.raises(ModelError, match=cause):
        load(folder, TorchKernels())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"model_type": "made_up"}, "model_type 'made_up'.*no causal model"),
        ({"model_type": None}, "model_type None"),
        ({"model_type": "bert"}, "model_type 'bert'.*not a decoder"),
        ({"model_type": "bloom"}, "model_type 'bloom'.*another attention"),
        ({"model_type": "gemma2"}, "model_type 'gemma2'.*caps its attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'.*longest"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor None"),
        ({"rope_scaling": "yarn"}, "rope_scaling 'yarn'"),
        ({"attention_bias": True}, "lack .*model.layers.0.self_attn.k_proj.bias"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window -1"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok 8 of 4"),
        (
            {"model_type": "gpt2", "quantization_config": {"quant_method": "fp8"}},
            "read only for the native families",
        ),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "method 'bitsandbytes'"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "1 no_rope_layers for 2 layers"),
        ({"num_key_value_heads": 3}, "4 heads of 16 over 3 KV heads"),
        ({"head_dim": 15}, "4 heads of 15"),
        ({"hidden_size": None}, "hidden_size None"),
        ({"num_hidden_layers": 0}, "num_hidden_layers 0"),
        ({"vocab_size": "259"}, "vocab_size '259'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps 'small'"),
        ({"rope_theta": 0}, "rope_theta 0"),
        ({"intermediate_size": 121}, r"gate_proj.weight has shape \(120, 64\).*\(121, 64\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification.*a classifier"),
        ({"architectures": ["LlamaModel"]}, "LlamaModel.*an embedder"),
        ({"is_causal": False}, "is_causal false.*an embedder"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types 'chunked"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"transformers_weights": "../other.safetensors"}, "in the model's folder"),
        ({"quantization_config": {"quant_method": "fp8", "transform_config": {"a": 1}}}, "rotat"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused_by_name(folder, change, cause):
    update_json(folder / "config.json", **change)

    assert_refused(folder, cause)


@pytest.mark.parametrize("name", ["config.json", "model-1.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.99])
def test_a_missing_or_truncated_file_is_named(tmp_path, name, kept):
    path = write_checkpoint(tmp_path, shards=2) / name
    content = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(content[: int(kept * len(content))])

    assert_refused(tmp_path, f"(cannot read|lacks) .*{name}")


def test_a_truncated_file_is_named_before_transformers_meets_it(tmp_path):
    path = write_checkpoint(tmp_path, hidden_act="gelu") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])

    assert_refused(tmp_path, r"cannot read .*model\.safetensors.*fetch it again")


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({}, f"lack {UP}"),
        ({UP: torch.zeros(64, 120)}, rf"{UP} has shape \(64, 120\).*use the config.json"),
        ({UP: torch.zeros(120, 64, dtype=torch.int8)}, f"{UP} is I8"),
    ],
)
def test_a_missing_or_unfit_tensor_is_named(folder, replacement, cause):
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items() if name != UP}
    save_file(tensors | replacement, path)

    assert_refused(folder, cause)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_config_alone_tells_the_size_of_the_matrices(tmp_path, family, tied):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=tied, **FAMILIES[family])
    tensors = load_file(folder / "model.safetensors").values()

    assert Checkpoint(folder).outline.parameters == sum(t.numel() for t in tensors if t.ndim == 2)


@pytest.mark.parametrize(
    ("gone", "added", "cause"),
    [
        ("model.safetensors", None, "neither model.safetensors nor .*; fetch"),
        ("model.safetensors", "pytorch_model.bin", "only as pytorch_model.bin.*save_pretrained"),
        ("model.safetensors", "model.safetensors.index.json", "has no weight_map"),
        ("model.safetensors", "tiny-q4.gguf", "GGUF.*safetensors release"),
        (None, "adapter_config.json", "an adapter; name its base"),
    ],
)
def test_a_folder_of_other_files_is_refused_with_the_way_out(folder, gone, added, cause):
    if gone:
        (folder / gone).unlink()
    if added:
        (folder / added).write_text("{}")

    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gguf/tiny-q4.gguf", "is a GGUF file; use the model's safetensors release"),
        ("gguf", "holds GGUF files; use the model's safetensors release"),
        ("lora", "adapter of 'acme/base'; name its base as `source`, and list it under `adapters`"),
    ],
)
def test_a_source_that_is_no_model_folder_is_named_for_what_it_is(tmp_path, source, cause):
    for name in ("gguf", "lora"):
        (tmp_path / name).mkdir()
    (tmp_path / "gguf/tiny-q4.gguf").write_bytes(b"GGUF")
    update_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="acme/base")
    save_file({"lora_A.weight": torch.zeros(1)}, tmp_path / "lora/adapter_model.safetensors")

    with pytest.raises(ConfigError, match=rf"models\[0\]\.source: .*{cause}"):
        survey(FleetConfig.parse({"models": [{"name": "a", "source": str(tmp_path / source)}]}))


def test_an_embedder_that_calls_itself_causal_is_refused(folder):
    update_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    Checkpoint(folder).check_weights()
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.Pooling"}]))

    assert_refused(folder, "modules.json pools.*an embedder")


def test_a_rope_for_each_kind_of_layer_is_not_taken_for_the_default_one():
    rope = {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}

    assert "full_attention" in non_native_setting({"model_type": "qwen3", "rope_parameters": rope})


@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_a_config_without_a_dtype_has_that_of_its_weights(tmp_path, dtype):
    update_json(write_checkpoint(tmp_path, dtype=getattr(torch, dtype)) / "config.json", dtype=None)

    assert Checkpoint(tmp_path).dtype == dtype


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_looks_for_every_tensor_that_the_family_has(tmp_path, family):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, **FAMILIES[family]))
    stored = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

    assert needed_tensors(checkpoint.outline) == stored


def test_a_path_is_never_looked_up_on_the_hub(folder):
    assert Checkpoint.fetch(str(folder), weights=True).folder == folder.resolve()
    with pytest.raises(ModelError, match="there is no folder"):
        Checkpoint.fetch(str(folder / "absent"), weights=True)
    with pytest.raises(ModelError, match="is a file; give a folder"):
        Checkpoint.fetch(str(folder / "model.safetensors"), weights=True)
    with pytest.raises(ModelError, match="has no revision 'v2'"):
        Checkpoint.fetch(str(folder), "v2", weights=True)


@pytest.mark.parametrize(
    ("gone", "cause"),
    [("model.safetensors.index.json", "shards but no"), ("model-1.safetensors", "lacks model-1")],
)
def test_a_local_folder_is_told_to_get_what_it_lacks(tmp_path, gone, cause):
    (write_checkpoint(tmp_path, shards=2) / gone).unlink()

    with pytest.raises(ModelError, match=f"{cause}.*into that folder$"):
        Checkpoint(tmp_path).check_weights()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("cause", ["git lfs pull", "cp -rL"])
def test_a_pointer_or_a_dangling_link_is_named_as_one(folder, name, cause):
    (path := folder / name).unlink()
    if "lfs" in cause:
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    else:
        path.symlink_to("../../blobs/00")
    checkpoint = Checkpoint(folder)

    with pytest.raises(ModelError, match=f"{name} is a .*{cause}"):
        checkpoint.tokenizer() if name == "tokenizer.json" else checkpoint.check_weights()


def test_a_folder_of_the_hubs_cache_points_to_its_snapshots(tmp_path):
    (tmp_path / "snapshots/abc").mkdir(parents=True)

    with pytest.raises(ModelError, match=r"under snapshots/: .*snapshots/abc"):
        Checkpoint(tmp_path).check_weights()


def test_the_libraries_versions_are_looked_up_once(folder, monkeypatch):
    first = Checkpoint(folder).tokenization
    monkeypatch.delattr("spectre_ray.models.tokenization.version")

    assert Checkpoint(folder).tokenization == first
