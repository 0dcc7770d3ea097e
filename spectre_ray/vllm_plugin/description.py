"""Describes the model that vLLM serves, in the terms by which the fleet pairs models."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from llguidance import LLTokenizer

from spectre_ray.channel.messages import PROTOCOL_VERSION
from spectre_ray.controller.policy import Policy
from spectre_ray.models.tokenization import TOKENIZER_FILES, read_tokenization
from spectre_ray.router.outside import Description
from spectre_ray.speculation.translation import Language
from spectre_ray.vllm_plugin.options import Options


def describe(config: Any, options: Options, on_gpu: bool) -> tuple[Description, Language | None]:
    """Of a `VllmConfig`. With a language, drafters of other vocabularies can serve it."""
    model, language = config.model_config, None
    tokenization = read_tokenization(_tokenizer_folder(model))
    if tokenization.spells_bytes:
        vocabulary = LLTokenizer(tokenization.tokenizer_json, slices=[])
        language = Language(vocabulary, tokenization.chat_format, tokenization.turn_ends)
    parameters = _parameters(model)
    description = Description(
        name=options.name_for(model.served_model_name),
        vocabulary=tokenization.vocabulary_digest,
        spells_bytes=tokenization.spells_bytes,
        parameters=parameters,
        weight_bytes=parameters * model.dtype.itemsize,
        window=model.max_model_len,
        gpus=config.parallel_config.world_size * on_gpu,
        gamma=1 + config.speculative_config.num_speculative_tokens,
        policy=Policy(options.policy),
        drafters=options.drafters,
        protocol=PROTOCOL_VERSION,
    )
    return description, language


def _tokenizer_folder(model: Any) -> Path:
    if (folder := Path(model.tokenizer)).is_dir():
        return folder
    patterns = list(TOKENIZER_FILES)
    return Path(
        snapshot_download(
            model.tokenizer, revision=model.tokenizer_revision, allow_patterns=patterns
        )
    )


def _parameters(model: Any) -> int:
    """As if it were a Llama, since no weights are loaded yet. It only has to rank drafters."""
    width: int = model.get_hidden_size()
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    keys: int = model.get_total_num_kv_heads() * model.get_head_size()
    layer = width * (2 * width + 2 * keys + 3 * (inner if isinstance(inner, int) else 3 * width))
    return int(model.get_total_num_hidden_layers() * layer + model.get_vocab_size() * width)
