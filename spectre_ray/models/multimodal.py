"""Finds the text model inside a multimodal checkpoint."""

import re
from pathlib import Path
from typing import Any

from spectre_ray.models.fields import Config, ModelError, first_line

TEXT_NAMES = {
    r"^(?:model\.language_model\.model|language_model\.model)\.": "model.",
    r"^(?:model\.language_model|language_model)\.lm_head\.": "lm_head.",
    r"^model\.(?:language_model|text_model)\.": "model.",
}
"""The prefixes of its tensors, and those that they have in a checkpoint of the text model alone."""

# These give a position three coordinates. For text all three are equal, which is plain RoPE.
_SAME_FOR_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def is_multimodal(config: Config) -> bool:
    return bool(config.get("text_config") or config.get("vision_config"))


def text_name(name: str) -> str:
    for prefix, plain in TEXT_NAMES.items():
        name = re.sub(prefix, plain, name)
    return name


def text_config(folder: Path) -> Config:
    """With every key. A file may leave out the defaults, which only transformers knows."""
    config: Config = transformers_configs(folder)[1].to_dict()
    return config | {"model_type": _SAME_FOR_TEXT.get(config["model_type"], config["model_type"])}


def transformers_configs(folder: Path) -> tuple[Any, Any]:
    """Of the whole model, and of the part that writes text. Most often they are one."""
    from transformers import AutoConfig  # which takes seconds

    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # of as many kinds as there are models
        raise ModelError(f"transformers has no causal model for it ({first_line(error)})") from None
    if (text := getattr(whole, "text_config", None)) is None:
        return whole, whole
    if whole.is_encoder_decoder:
        raise ModelError("it is not a decoder alone")
    if (is_tied := getattr(whole, "tie_word_embeddings", None)) is not None:
        text.tie_word_embeddings = is_tied  # the output layer belongs to the whole
    return whole, text
