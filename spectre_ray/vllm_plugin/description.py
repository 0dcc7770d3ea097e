"""Describes the model that vLLM serves, in the terms by which the fleet pairs models."""

from typing import Any

from spectre_ray.channel.messages import PROTOCOL_VERSION
from spectre_ray.controller.policy import Policy
from spectre_ray.models.tokenization import tokenization_of
from spectre_ray.router.outside import Description
from spectre_ray.speculation.translation import Language
from spectre_ray.vllm_plugin.options import Options


def describe(
    config: Any, tokenizer: Any, options: Options, on_gpu: bool
) -> tuple[Description, Language | None]:
    """Of a `VllmConfig`. With a language, drafters of other vocabularies can serve it."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"the fleet pairs models by their tokenizer.json, and this server's tokenizer is a "
            f"{type(tokenizer).__name__}; start it with `--tokenizer-mode hf`"
        )
    model, ranks, language = config.model_config, config.parallel_config, None
    tokenization = tokenization_of(tokenizer, tokenizer.backend_tokenizer.to_str())
    if tokenization.spells_bytes:
        language = Language.read(tokenization, tokenization.turn_ends)
    parameters = _parameters(model)
    description = Description(
        name=options.name_for(model.served_model_name),
        vocabulary=tokenization.vocabulary_digest,
        spells_bytes=tokenization.spells_bytes,
        parameters=parameters,
        weight_bytes=parameters * model.dtype.itemsize,
        window=model.max_model_len,
        gpus=ranks.world_size * on_gpu,
        gpu_kind=options.gpu,
        gamma=1 + config.speculative_config.num_speculative_tokens,
        # A pipeline's next batch has other rows, and so would void each look-ahead.
        policy=Policy.ORDINARY if ranks.pipeline_parallel_size > 1 else Policy(options.policy),
        drafters=options.drafters,
        protocol=PROTOCOL_VERSION,
    )
    return description, language


def _parameters(model: Any) -> int:
    """As if it were a Llama, since no weights are loaded yet. It only has to rank drafters."""
    width: int = model.get_hidden_size()
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    keys: int = model.get_total_num_kv_heads() * model.get_head_size()
    layer = width * (2 * width + 2 * keys + 3 * (inner if isinstance(inner, int) else 3 * width))
    return int(model.get_total_num_hidden_layers() * layer + model.get_vocab_size() * width)
