"""Models that run through transformers, on our paged attention."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from spectre_ray.controller.policy import Policy
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models import transformers_backend
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.kernels.passes import load, logits_of, random_tokens
from tests.support.checkpoints import VOCAB_SIZE, update_json, write_tokenizer
from tests.support.memory_fleet import make_engine, make_request, paired, plain

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 96},
    "llama": GROUPED | {"attention_bias": True, "hidden_act": "gelu"},
    "gemma3_text": GROUPED | {"head_dim": 32, "sliding_window": 7, "sliding_window_pattern": 2},
    "mixtral": GROUPED | {"num_local_experts": 3},
}


def write_with_transformers(folder, family, **overrides):
    torch.manual_seed(0)
    usual = {
        "vocab_size": VOCAB_SIZE,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(family, **usual | SIZES | MODELS.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@pytest.mark.parametrize("family", MODELS)
def test_logits_match_transformers_own_over_ragged_chunks(tmp_path, family):
    theirs, sequences = write_with_transformers(tmp_path, family), random_tokens(70, 33, 1)
    with torch.no_grad():
        expected = np.concatenate(
            [theirs(torch.tensor([tokens])).logits[0] for tokens in sequences]
        )

    Checkpoint(tmp_path).check_weights()
    assert Checkpoint(tmp_path).outline.parameters == theirs.num_parameters()
    for kernels in (CpuKernels(), TorchKernels()):
        actual = logits_of(load(tmp_path, kernels), sequences, chunk=21, shuffle=1)
        np.testing.assert_allclose(np.concatenate(actual), expected, atol=5e-4)


def test_speculation_leaves_its_text_unchanged(tmp_path):
    write_with_transformers(tmp_path, "gpt2")
    engine, request = make_engine(tmp_path, max_batch_tokens=40), make_request(prompt_tokens=50)
    expected = plain(engine, request)
    fleet, target, _ = paired(engine, make_engine(tmp_path, int8_copy=True), policy=Policy.AUTO)
    target.submit(request)
    fleet.run()

    assert fleet.answer(request.id).tokens == expected.tokens
    assert fleet.answer(request.id).usage.accepted > 0


def test_a_model_that_our_attention_would_change_is_refused(tmp_path, monkeypatch):
    write_with_transformers(tmp_path, "gpt2")
    monkeypatch.setattr(
        transformers_backend,
        "Heads",
        lambda count, window, real=transformers_backend.Heads: real(count, window=3),
    )

    with pytest.raises(
        ModelError, match="gpt2 cannot be served: on paged attention its logits are off"
    ):
        load(tmp_path, CpuKernels())


def test_it_is_not_split_over_ranks(tmp_path):
    write_with_transformers(tmp_path, "gpt2")

    with pytest.raises(ModelError, match="gpt2 runs through transformers, and so on one rank only"):
        Checkpoint(tmp_path).outline.check_split(2)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("gpt2", {"n_layer": 3}, r"lack some .* such as transformer\.h\.2"),
        ("gpt2", {"vocab_size": 300}, r"wte.weight has shape \(259, 64\).*\(300, 64\)"),
        ("mixtral", {"intermediate_size": 97}, "lack some .* such as .*experts"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "looks both ways"),
        ("mixtral", {"model_type": "gpt_oss", "head_dim": 16}, "attention sinks"),
    ],
)
def test_what_would_not_start_is_refused_before_loading(tmp_path, family, change, cause):
    write_with_transformers(tmp_path, family)
    update_json(tmp_path / "config.json", **change)

    with pytest.raises(ModelError, match=cause):
        Checkpoint(tmp_path).check_weights()
