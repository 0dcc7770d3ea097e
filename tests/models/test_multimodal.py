"""The text model inside a multimodal checkpoint answers text as the whole model does."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.kernels.passes import load, logits_of, random_tokens
from tests.support.checkpoints import VOCAB_SIZE, update_json, write_checkpoint, write_tokenizer

LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
TEXT = LAYERS | {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = LAYERS | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"depth": 1, "num_heads": 4, "out_hidden_size": 64}
MODELS = {  # what its text and its vision need, and whether our own decoder runs it
    "llava": ({"model_type": "qwen2"}, {}, True),
    "mistral3": ({"model_type": "mistral"}, {}, True),
    "smolvlm": ({"model_type": "llama"}, {}, True),
    "qwen2_5_vl": (QWEN_TEXT, QWEN_VISION, True),
    "qwen3_vl": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": []}, True),
    "gemma3": ({"sliding_window": 7, "sliding_window_pattern": 2}, {}, False),
}


@pytest.mark.parametrize("family", MODELS)
def test_logits_match_those_of_the_whole_model(tmp_path, family):
    (text, vision, is_native), sequences = MODELS[family], random_tokens(40)
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=VISION | vision)
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path, max_shard_size="200KB")
    write_tokenizer(tmp_path)
    with torch.no_grad():
        expected = whole(torch.tensor(sequences)).logits

    [model] = survey(FleetConfig.parse({"models": [{"name": "a", "source": str(tmp_path)}]}))
    actual = logits_of(load(tmp_path, TorchKernels()), sequences, chunk=21)

    np.testing.assert_allclose(actual, expected, atol=5e-4)
    assert isinstance(Checkpoint(tmp_path).outline, Architecture) == is_native
    others = sum(p.numel() for name, p in whole.named_parameters() if "vis" in name)
    assert model.weight_bytes <= 4 * (whole.num_parameters() - others)


def test_a_text_config_may_leave_out_its_defaults(tmp_path):
    plain, wrapped = (write_checkpoint(tmp_path / name) for name in ("plain", "wrapped"))
    text = json.loads((plain / "config.json").read_text())
    del text["model_type"], text["rope_theta"]
    (wrapped / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    tensors = load_file(plain / "model.safetensors")
    save_file({f"language_model.{n}": t for n, t in tensors.items()}, wrapped / "model.safetensors")

    ours, alone = (logits_of(load(f, TorchKernels()), random_tokens(9)) for f in (wrapped, plain))

    np.testing.assert_array_equal(ours, alone)
    assert (Checkpoint(wrapped).dtype, Checkpoint(wrapped).end_tokens) == ("bfloat16", {2})


@pytest.mark.parametrize(
    ("family", "text", "cause"),
    [
        ("llava", "gemma2", "'gemma2' in its text model, .*caps its attention"),
        ("florence2", "bart", "'florence2', .*not a decoder alone"),
        ("made_up", "llama", "'made_up', .*transformers has no causal model"),
    ],
)
def test_one_that_cannot_be_served_is_given_the_true_reason(tmp_path, family, text, cause):
    update_json(tmp_path / "config.json", model_type=family, text_config={"model_type": text})

    with pytest.raises(ModelError, match=cause):
        Checkpoint(tmp_path).check_weights()
