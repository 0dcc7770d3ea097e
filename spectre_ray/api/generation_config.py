"""Reads how a checkpoint asks to be decoded: each setting is obeyed, or refused by name."""

from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from spectre_ray.api.field_types import MAX_BIASES
from spectre_ray.api.job import Json
from spectre_ray.engine.request import Sampling, Token
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError

_FILE = "generation_config.json"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_BANNED = -100.0  # as in OpenAI's logit_bias

# What would change transformers' tokens and we cannot do, each with its value for "off". Settings
# that matter only to beam search are covered by `num_beams`.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
    "watermarking_config": None,
}

_Stop = Annotated[str, Meta(min_length=1)]


class _Settings(Struct):
    do_sample: bool = True
    suppress_tokens: list[Token] = []
    bad_words_ids: list[list[Token]] = []
    stop_strings: _Stop | list[_Stop] = []
    # Not max_length, which is often left from another model: Llama 3's is half its window.
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


class GenerationDefaults(Struct, frozen=True):
    sampling: Json  # fields of `Sampling`
    logit_bias: dict[int, float]
    stop: tuple[str, ...]
    max_new_tokens: int | None


def generation_defaults(checkpoint: Checkpoint) -> GenerationDefaults:
    """Raises `ModelError` for a setting that cannot be obeyed."""
    file = _FILE if (checkpoint.folder / _FILE).exists() else "config.json"  # as transformers does
    given = {k: v for k, v in checkpoint.read_json(file).items() if v not in (None, [], {})}
    sampling = {"temperature": 1.0} | {key: given[key] for key in _SAMPLING if key in given}
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    try:
        convert(sampling, Sampling)
        settings = convert(given, _Settings)
    except ValidationError as error:
        raise ModelError(f"{file}: {error}") from error

    # transformers never bans an end token as a bad word.
    words = [word for word in settings.bad_words_ids if len(word) == 1]
    banned = {word[0] for word in words} - checkpoint.end_tokens | set(settings.suppress_tokens)
    faults = [
        f"{key} {given[key]!r:.60}"
        for key, off in _UNSUPPORTED.items()
        if given.get(key, off) != off
    ]
    if len(words) < len(settings.bad_words_ids):
        faults.append("bad_words_ids with a word of several tokens")
    if len(banned) > MAX_BIASES:
        faults.append(f"over {MAX_BIASES} tokens in suppress_tokens and bad_words_ids")
    if faults:
        raise ModelError(
            f"{file} has {' and '.join(faults)}, which cannot be obeyed; "
            "serve a copy of the model's folder with that left out"
        )

    stop = settings.stop_strings
    return GenerationDefaults(
        sampling=sampling if settings.do_sample else sampling | {"temperature": 0.0},
        logit_bias={token: _BANNED for token in banned if token < checkpoint.vocab_size},
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        max_new_tokens=settings.max_new_tokens,
    )
