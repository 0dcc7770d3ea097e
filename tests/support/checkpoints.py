"""Tiny Llama checkpoints with random weights and a byte-level tokenizer."""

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


def byte_tokenizer(reverse=False):
    """One token for each byte, so any character beyond ASCII is split over tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    vocabulary = {token: id_ for id_, token in enumerate(SPECIAL_TOKENS + alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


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
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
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
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes
