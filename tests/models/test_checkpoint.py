"""Finding a checkpoint, and refusing one that cannot be served."""

import json
from fnmatch import fnmatch
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre_ray.kernels.reference import ReferenceKernels
from spectre_ray.models.architecture import ModelError
from spectre_ray.models.checkpoint import Checkpoint
from tests.kernels.passes import load
from tests.support.checkpoints import END_TOKEN, byte_tokenizer, write_checkpoint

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
        load(folder, ReferenceKernels())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type 'llama3'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_type 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ({"attention_bias": True}, "attention_bias True"),
        ({"mlp_bias": True}, "mlp_bias True"),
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
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_config_alone_tells_the_size_of_the_matrices(tmp_path, dtype, tied):
    folder = write_checkpoint(tmp_path, dtype=dtype, tie_word_embeddings=tied)
    tensors = load_file(folder / "model.safetensors").values()

    assert Checkpoint(folder).weight_bytes == sum(t.nbytes for t in tensors if t.ndim == 2)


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
