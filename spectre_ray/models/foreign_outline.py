"""Asks transformers for the shape of a model that our decoder does not know."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from spectre_ray.models.architecture import Outline, check_heads
from spectre_ray.models.fields import ModelError, first_line, size

_LAYER_KINDS = {"full_attention", "sliding_attention"}


def foreign_outline(folder: Path) -> Outline:
    """Refuses what can be refused without the weights."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # of as many kinds as there are models
        raise ModelError(f"transformers has no causal model for it ({first_line(error)})") from None
    if obstacle := _obstacle(model):
        raise ModelError(obstacle)

    def read(key: str, default: int | None = None) -> int:
        return size({key: getattr(model.config, key, None)}, key, default)

    hidden, heads = read("hidden_size"), read("num_attention_heads")
    kv_heads, head_dim = read("num_key_value_heads", heads), read("head_dim", hidden // heads)
    check_heads(heads, kv_heads, head_dim)
    return Outline(
        config.model_type, read("vocab_size"), hidden, read("num_hidden_layers"),
        heads, kv_heads, head_dim, read("max_position_embeddings"), model.num_parameters(),
    )  # fmt: skip


def _obstacle(model: Any) -> str | None:
    config = model.config
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        return "it is not a decoder alone"
    if not model.is_backend_compatible():
        return "transformers cannot run it on another attention"
    if kinds := set(getattr(config, "layer_types", None) or ()) - _LAYER_KINDS:
        return f"it has {min(kinds)} layers"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    if getattr(config, "kv_lora_rank", None):
        return "it has latent attention"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its RoPE changes with the longest sequence in the batch"
    return None
