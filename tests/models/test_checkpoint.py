"""Finding a checkpoint, and refusing one that cannot be served."""

import json
from fnmatch import fnmatch
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.kernels.passes import load
from tests.support.checkpoints import END_TOKEN, FAMILIES, byte_tokenizer, write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


@pytest.fixture
def hub(monkeypatch, tiny):
    download = Mock(return_value=str(tiny))
    monkeypatch.setattr("spectre_ray.models.checkpoint.snapshot_download", download)
    return download


def assert_refused(folder, cause):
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
        ({"attention_bias": True}, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window -1"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok 8 of 4"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method 'gptq'"),
        (
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "format": "pack-quantized",
                }
            },
            "'compressed-tensors' in format 'pack-quantized'",
        ),
        (
            {"model_type": "gpt2", "quantization_config": {"quant_method": "fp8"}},
            "FP8 is read only",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ({"num_key_value_heads": 3}, "4 heads of 16 over 3 KV heads"),
        ({"head_dim": 15}, "4 heads of 15"),
        ({"hidden_size": None}, "hidden_size None"),
        ({"num_hidden_layers": 0}, "num_hidden_layers 0"),
        ({"vocab_size": "259"}, "vocab_size '259'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps 'small'"),
        ({"rope_theta": 0}, "rope_theta 0"),
        ({"intermediate_size": 121}, r"gate_proj.weight has shape \(120, 64\).*\(121, 64\)"),
        ({"num_hidden_layers": 3}, "cannot read model.layers.2"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused_by_name(folder, change, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))

    assert_refused(folder, cause)


@pytest.mark.parametrize("name", ["config.json", "model-1.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.99])
def test_a_missing_or_truncated_file_is_named(tmp_path, name, kept):
    path = write_checkpoint(tmp_path, shards=2) / name
    content = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(content[: int(kept * len(content))])

    assert_refused(tmp_path, f"cannot read .*{name}")


def test_a_truncated_file_is_named_before_transformers_meets_it(tmp_path):
    path = write_checkpoint(tmp_path, hidden_act="gelu") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])

    assert_refused(tmp_path, r"cannot read .*model\.safetensors.*fetch it again")


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({}, f"cannot read {UP}"),
        ({UP: torch.zeros(64, 120)}, rf"{UP} has shape \(64, 120\)"),
        ({UP: torch.zeros(120, 64, dtype=torch.int8)}, f"{UP} is torch.int8"),
    ],
)
def test_a_missing_or_unfit_tensor_is_named(folder, replacement, cause):
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items() if name != UP}
    save_file(tensors | replacement, path)

    assert_refused(folder, cause)


def test_an_unreadable_tokenizer_is_named(folder):
    (folder / "tokenizer.json").write_text("{")

    with pytest.raises(ModelError, match=r"cannot read .*tokenizer\.json"):
        Checkpoint(folder).tokenizer()


def test_the_vocabulary_digest_follows_token_ids_and_not_the_model(tiny, tmp_path):
    padded = write_checkpoint(tmp_path / "padded", seed=1, vocab_size=320)
    reordered = write_checkpoint(tmp_path / "reordered", tokenizer=byte_tokenizer(reverse=True))
    digest = Checkpoint(tiny).vocabulary_digest()

    assert Checkpoint(padded).vocabulary_digest() == digest
    assert Checkpoint(reordered).vocabulary_digest() != digest


def test_the_generation_config_overrides_the_end_tokens(folder):
    assert Checkpoint(folder).end_tokens == {END_TOKEN}
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert Checkpoint(folder).end_tokens == {5, 6}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_config_alone_tells_the_size_of_the_matrices(tmp_path, family, tied):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=tied, **FAMILIES[family])
    tensors = load_file(folder / "model.safetensors").values()

    assert Checkpoint(folder).outline.parameters == sum(t.numel() for t in tensors if t.ndim == 2)


@pytest.mark.parametrize("weights", [False, True])
def test_the_hub_is_asked_for_the_revision_and_for_weights_only_if_wanted(hub, tiny, weights):
    assert Checkpoint.fetch("acme/tiny", "v2", weights=weights).folder == tiny

    (source,), options = hub.call_args
    assert (source, options["revision"]) == ("acme/tiny", "v2")
    for name in ("model.safetensors", "model-00001-of-00002.safetensors"):
        assert any(fnmatch(name, pattern) for pattern in options["allow_patterns"]) == weights


def test_a_failed_download_names_the_model_and_the_cause(hub):
    hub.side_effect = OSError("no such revision")

    with pytest.raises(ModelError, match=r"'acme/tiny'.*no such revision"):
        Checkpoint.fetch("acme/tiny", "v2", weights=True)


def test_a_path_is_never_looked_up_on_the_hub(hub, folder):
    assert Checkpoint.fetch(str(folder), weights=True).folder == folder.resolve()
    with pytest.raises(ModelError, match="there is no folder"):
        Checkpoint.fetch(str(folder / "absent"), weights=True)
    with pytest.raises(ModelError, match="has no revision 'v2'"):
        Checkpoint.fetch(str(folder), "v2", weights=True)
    hub.assert_not_called()
