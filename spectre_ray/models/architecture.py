"""Reads a decoder's shape from its config.json, refusing what we would compute wrongly."""

from dataclasses import dataclass
from typing import Any


class ModelError(Exception):
    """A model that cannot be served. The message names the cause."""


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    max_positions: int
    tied_embeddings: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        quantization = config.get("quantization_config") or {}
        for key, value, supported in (
            ("model_type", config.get("model_type"), "llama"),
            ("hidden_act", config.get("hidden_act", "silu"), "silu"),
            ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
            ("attention_bias", config.get("attention_bias", False), False),
            ("mlp_bias", config.get("mlp_bias", False), False),
            ("quant_method", quantization.get("quant_method"), None),
        ):
            if value != supported:
                raise ModelError(
                    f"config.json has {key} {value!r}; only {supported!r} is supported"
                )

        hidden_size, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        kv_heads = _size(config, "num_key_value_heads", heads)
        head_dim = _size(config, "head_dim", hidden_size // heads)
        if heads % kv_heads or head_dim % 2:
            raise ModelError(
                f"config.json has {heads} heads of {head_dim} over {kv_heads} KV heads; "
                "the heads must divide evenly, and their size be even"
            )
        return cls(
            vocab_size=_size(config, "vocab_size"),
            hidden_size=hidden_size,
            mlp_size=_size(config, "intermediate_size"),
            layers=_size(config, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=_number(config, "rms_norm_eps", 1e-6),
            rope_theta=_number(config | rope, "rope_theta", 10_000),
            max_positions=_size(config, "max_position_embeddings", 2048),
            tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        )

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * 4

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.mlp_size) + embeddings)


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise ModelError(f"config.json has {key} {value!r}; it must be a positive integer")
    return value


def _number(config: dict[str, Any], key: str, default: float) -> float:
    value = default if config.get(key) is None else config[key]
    if type(value) not in (int, float) or not value > 0:
        raise ModelError(f"config.json has {key} {value!r}; it must be a positive number")
    return float(value)
