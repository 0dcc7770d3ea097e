"""Tiny checkpoints with random weights and a byte-level tokenizer."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
HERMES_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}"
)
LLAMA3_TEMPLATE = (
    '{% if tools %}Environment: ipython. Answer with "name" and "parameters": {{ tools | tojson }}'
    "{% endif %}" + TEMPLATE
)
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {},
    "llama3": {
        "rope_scaling": _STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "mistral": {"model_type": "mistral", "sliding_window": 37},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": _STRETCHED | {"rope_type": "yarn"},
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 44,
        "norm_topk_prob": True,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": 0},
}
"""Overrides of config.json that use what is particular to each native family."""


def byte_tokenizer(reverse=False):
    """One token for each byte, so any character beyond ASCII is split over tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    vocabulary = {token: id_ for id_, token in enumerate(SPECIAL_TOKENS + alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    """Its config keeps transformers from putting a family's own rules and tokens in its place."""
    unnamed = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    config = {"tokenizer_class": "TokenizersBackend", "chat_template": template} | unnamed
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))


def update_json(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def write_checkpoint(
    folder,
    *,
    seed=0,
    noise=0.0,
    dtype=torch.bfloat16,
    shards=1,
    tokenizer=None,
    template=TEMPLATE,
    **overrides,
):
    """Equal seeds give equal weights; `noise` then makes a drafter that is right only sometimes.

    `overrides` are keys of config.json. A larger `vocab_size` pads the same embedding table.
    """
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 120,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        "eos_token_id": END_TOKEN,
        "dtype": str(dtype).removeprefix("torch."),
    } | overrides
    tensors = {}
    for index, (name, shape) in enumerate(_shapes(config).items()):
        weight = _random(shape, seed * 1000 + index) + noise * _random(shape, 999_000 + index)
        weight = 1 + weight / 10 if len(shape) == 1 else weight * 2 / shape[1] ** 0.5
        tensors[name] = weight.to(dtype)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, tokenizer, template)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _random(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    if len(shape) == 1:
        return torch.randn(shape, generator=generator)
    # Row by row, so that a taller table begins with the same rows.
    return torch.stack([torch.randn(shape[1], generator=generator) for _ in range(shape[0])])


def _shapes(config):
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
    }
    if config["model_type"].startswith("qwen3"):
        layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    for index in range(config["num_hidden_layers"]):
        prefix, parts = f"model.layers.{index}", dict(layer)
        if "num_experts" in config and index not in config["mlp_only_layers"]:
            parts["mlp.gate"] = (config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                parts |= _mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
        else:
            parts |= _mlp("mlp", hidden, mlp)
        shapes |= {f"{prefix}.{name}.weight": shape for name, shape in parts.items()}
        if config["model_type"] == "qwen2":
            sizes = {"q": q, "k": kv, "v": kv}
            shapes |= {
                f"{prefix}.self_attn.{name}_proj.bias": (size,) for name, size in sizes.items()
            }
    return shapes


def _mlp(prefix, hidden, width):
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{prefix}.{name}_proj": size for name, size in sizes.items()}
