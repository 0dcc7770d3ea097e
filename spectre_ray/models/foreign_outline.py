"""Asks transformers for the shape and the tensors of a model that our decoder does not know."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from spectre_ray.models.architecture import LAYER_KINDS, Outline, check_heads
from spectre_ray.models.fields import ModelError, first_line, size
from spectre_ray.models.multimodal import transformers_configs
from spectre_ray.models.tensors import Stored

_SHAPE_KEYS = {"head_dim", "hidden_size", "num_attention_heads", "num_key_value_heads"}


def foreign_outline(folder: Path) -> Outline:
    """Refuses what can be refused without the weights."""
    model = _without_weights(folder)
    if obstacle := _obstacle(model):
        raise ModelError(obstacle)

    config = model.config

    def read(key: str, default: int | None = None) -> int:
        return size({key: getattr(config, key, None)}, key, default)

    hidden, heads = read("hidden_size"), read("num_attention_heads")
    kv_heads, head_dim = read("num_key_value_heads", heads), read("head_dim", hidden // heads)
    check_heads(heads, kv_heads, head_dim)
    return Outline(
        config.model_type, read("vocab_size"), hidden, read("num_hidden_layers"),
        heads, kv_heads, head_dim, read("max_position_embeddings"), model.num_parameters(),
    )  # fmt: skip


def check_foreign_tensors(folder: Path, tensors: Mapping[str, Stored]) -> None:
    """transformers renames and fuses some as it loads, so those are matched only by their size."""
    model = _without_weights(folder)
    spare, unmatched = {name: math.prod(each.shape) for name, each in tensors.items()}, {}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, parameter in model.named_parameters():
        key = name if name in spare else name.removeprefix(f"{model.base_model_prefix}.")
        if key in spare:
            if spare.pop(key) != parameter.numel():
                shapes = f"{tensors[key].shape}; config.json implies {tuple(parameter.shape)}"
                raise ModelError(f"{key} has shape {shapes}")
        elif not any(re.search(pattern, name) for pattern in optional):
            unmatched[name] = parameter.numel()
    if sum(unmatched.values()) > sum(spare.values()):
        raise ModelError(
            f"its weights lack some that config.json implies, such as {min(unmatched)}; "
            "fetch both again"
        )


def causal_config(folder: Path) -> Any:
    """Of the text model alone, unless transformers knows it only as a part of the whole."""
    whole, text = transformers_configs(folder)
    for config in (text, whole):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return config
    raise ModelError("transformers has no causal model for it")


def _without_weights(folder: Path) -> Any:
    config = causal_config(folder)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # of as many kinds as there are models
        raise ModelError(f"transformers has no causal model for it ({first_line(error)})") from None


def _obstacle(model: Any) -> str | None:
    config = model.config
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        return "it is not a decoder alone"
    if kinds := set(getattr(config, "layer_types", None) or ()) - set(LAYER_KINDS):
        return f"it has {min(kinds)} layers"
    if not model.is_backend_compatible():
        return "transformers cannot run it on another attention"
    if varying := _SHAPE_KEYS.intersection(getattr(config, "per_layer_attributes", None) or ()):
        return f"its layers differ in {min(varying)}"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return "it has attention sinks"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention looks both ways, as an embedder's does"
    if getattr(config, "kv_lora_rank", None):
        return "it has latent attention"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its RoPE changes with the longest sequence in the batch"
    return None
