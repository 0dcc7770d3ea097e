"""Reads a model's shape from its config.json. The native families differ only in its fields."""

from dataclasses import dataclass

from spectre_ray.models.fields import Config, ModelError, number, size
from spectre_ray.models.rope import KINDS, Rope, rope_section

# For each native family, what transformers assumes of a key that is left out.
_QWEN = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
}
_FAMILIES: dict[str, Config] = {
    "llama": {},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "smollm3": {
        "max_position_embeddings": 32768,
        "sliding_window": None,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
}
LAYER_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Outline:
    """What is known of any model, native or not, before its weights are read."""

    family: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    parameters: int

    def kv_values_per_token(self, ranks: int = 1) -> int:
        """On each rank. When there are more ranks than KV heads, several hold the same head."""
        return self.layers * 2 * max(1, self.kv_heads // ranks) * self.head_dim

    def check_split(self, ranks: int) -> None:
        if ranks > 1:
            raise ModelError(f"{self.family} runs through transformers, and so on one rank only")


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    mlp_size: int
    rescales: bool
    layers: frozenset[int]  # the others have one MLP

    @classmethod
    def from_config(cls, config: Config, layers: int) -> "Mixture":
        experts = size(
            config, "num_local_experts" if "num_local_experts" in config else "num_experts"
        )
        top_k, step = size(config, "num_experts_per_tok", 8), size(config, "decoder_sparse_step", 1)
        if top_k > experts:
            raise ModelError(f"config.json has num_experts_per_tok {top_k} of {experts} experts")
        dense = _list(config, "mlp_only_layers")
        sparse = frozenset(index for index in range(step - 1, layers, step) if index not in dense)
        width = size(config, "moe_intermediate_size")
        return cls(experts, top_k, width, bool(config.get("norm_topk_prob")), sparse)


@dataclass(frozen=True)
class Architecture(Outline):
    """A model that our own decoder runs."""

    mlp_size: int
    norm_eps: float
    rope: Rope
    nope_layers: frozenset[int]  # which have no RoPE
    tied_embeddings: bool
    windows: tuple[int, ...]  # of each layer; 0 sees everything
    qkv_bias: bool
    head_norm: bool
    mixture: Mixture | None

    @classmethod
    def from_config(cls, config: Config) -> "Architecture":
        """For a config with no `non_native_setting`."""
        family = config["model_type"]
        config = _FAMILIES[family] | config
        hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
        kv_heads = size(config, "num_key_value_heads", heads)
        head_dim = size(config, "head_dim", hidden // heads)
        check_heads(heads, kv_heads, head_dim)
        layers, positions = (
            size(config, "num_hidden_layers"),
            size(config, "max_position_embeddings", 2048),
        )
        vocab_size, mlp_size = size(config, "vocab_size"), size(config, "intermediate_size")
        is_tied = bool(config.get("tie_word_embeddings"))
        mixture = Mixture.from_config(config, layers) if family == "qwen3_moe" else None
        nope_layers = _nope_layers(config, layers) if family == "smollm3" else frozenset()

        rows = layers * (2 * (heads + kv_heads) * head_dim + 3 * mlp_size) + vocab_size * (
            2 - is_tied
        )
        if mixture:
            rows += len(mixture.layers) * (
                mixture.experts * (3 * mixture.mlp_size + 1) - 3 * mlp_size
            )
        return cls(
            family=family,
            vocab_size=vocab_size,
            hidden_size=hidden,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=positions,
            parameters=rows * hidden,
            mlp_size=mlp_size,
            norm_eps=number(config, "rms_norm_eps", 1e-6),
            rope=Rope.from_config(config, positions),
            nope_layers=nope_layers,
            tied_embeddings=is_tied,
            windows=_windows(config, layers, nope_layers),
            qkv_bias=family == "qwen2",
            head_norm=family in ("qwen3", "qwen3_moe"),
            mixture=mixture,
        )

    def check_split(self, ranks: int) -> None:
        def fits(count: int) -> bool:
            return not self.heads % count and not (self.kv_heads % count and count % self.kv_heads)

        if not fits(ranks):
            choices = ", ".join(str(count) for count in range(1, self.heads + 1) if fits(count))
            raise ModelError(
                f"{self.heads} heads over {self.kv_heads} KV heads do not split {ranks} ways; "
                f"use {choices}"
            )


def non_native_setting(config: Config) -> str | None:
    """The first setting that our own decoder does not compute, if there is one."""
    rope, kinds = rope_section(config), _list(config, "layer_types")
    settings: tuple[tuple[Config, str, tuple[object, ...]], ...] = (
        ({"model_type": None} | config, "model_type", tuple(_FAMILIES)),
        (config, "hidden_act", ("silu",)),
        (config, "attention_bias", (False, None)),
        (config, "mlp_bias", (False, None)),
        (config, "per_layer_config", (None, {})),
        *(({"layer_types": kind}, "layer_types", LAYER_KINDS) for kind in kinds),
        *((rope, kind, ()) for kind in LAYER_KINDS),  # a RoPE for each kind of layer
        (rope, "rope_type", KINDS),
        (rope, "partial_rotary_factor", (1, None)),
        (rope, "mscale_all_dim", (None,)),
        (rope, "truncate", (True,)),
    )
    for source, key, native in settings:
        if key in source and source[key] not in native:
            return f"{key} {source[key]!r}"
    return None


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    if heads % kv_heads or head_dim % 2:
        raise ModelError(
            f"config.json has {heads} heads of {head_dim} over {kv_heads} KV heads; "
            "the heads must divide evenly, and their size be even"
        )


def _nope_layers(config: Config, layers: int) -> frozenset[int]:
    if config.get("no_rope_layers") is None:
        step = size(config, "no_rope_layer_interval", 4)
        return frozenset(range(step - 1, layers, step))
    has_rope = _list(config, "no_rope_layers")  # whatever its name suggests
    if len(has_rope) < layers:
        raise ModelError(f"config.json has {len(has_rope)} no_rope_layers for {layers} layers")
    return frozenset(index for index in range(layers) if not has_rope[index])


def _windows(config: Config, layers: int, nope_layers: frozenset[int]) -> tuple[int, ...]:
    family = config["model_type"]
    is_on = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not is_on or config["sliding_window"] is None:
        return (0,) * layers
    window = size(config, "sliding_window")
    if family != "qwen3_moe" and (kinds := _list(config, "layer_types")):
        if len(kinds) != layers:
            raise ModelError(f"config.json has {len(kinds)} layer_types for {layers} layers")
        return tuple(window * (kind == "sliding_attention") for kind in kinds)
    if family in ("mistral", "qwen3_moe"):
        return (window,) * layers
    if family == "smollm3":
        return tuple(window * (index in nope_layers) for index in range(layers))
    first = config["max_window_layers"] and size(config, "max_window_layers")
    return tuple(window * (index >= (first or 0)) for index in range(layers))


def _list(config: Config, key: str) -> list[object]:
    if not isinstance(value := config.get(key) or [], list):
        raise ModelError(f"config.json has {key} {value!r}; it must be a list")
    return value
