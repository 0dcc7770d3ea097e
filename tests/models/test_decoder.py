"""Our decoder computes what transformers computes in fp32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from spectre_ray.engine.gpu_loading import proportions
from spectre_ray.engine.request import Request
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.gpu.samples import Samples
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.ranks import ALONE
from spectre_ray.models.tensors import EMBEDDING, HEAD
from spectre_ray.models.weights import StoredWeights
from tests.engine.driving import answers
from tests.kernels.passes import ODD_SIZES, load, logits_of, random_tokens
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.memory_fleet import make_engine

VARIANTS = FAMILIES | {
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shards": 3},
    "odd sizes": ODD_SIZES | {"hidden_size": 78},
    "rope_theta and eps": {"rope_theta": 500.0, "rms_norm_eps": 0.01},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 130_000.0}},
    "trained length at the top": {
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
        "original_max_position_embeddings": 32,
    },
    "trained length in both places": FAMILIES["llama3"] | {"original_max_position_embeddings": 32},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral without a window": {"model_type": "mistral", "sliding_window": None},
    "mistral with layer_types": FAMILIES["mistral"]
    | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2 with its window off": FAMILIES["qwen2"] | {"use_sliding_window": False},
    "qwen2 with layer_types": FAMILIES["qwen2"]
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "smollm3 with a window where there is no rope": FAMILIES["smollm3"]
    | {
        "no_rope_layers": None,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    "experts in every other layer": FAMILIES["qwen3_moe"]
    | {
        "num_hidden_layers": 2,
        "mlp_only_layers": [0],
        "decoder_sparse_step": 2,
        "norm_topk_prob": False,
    },
}
TIED_LAYOUTS = {
    "only the head": lambda rest, table: rest | {HEAD: table},
    "both, equal": lambda rest, table: rest | {EMBEDDING: table, HEAD: table.clone()},
    "both, different": lambda rest, table: rest | {EMBEDDING: table, HEAD: table.flip(0)},
    "no prefix": lambda rest, table: {
        name.removeprefix("model."): each for name, each in (rest | {EMBEDDING: table}).items()
    },
}
QUESTIONS = [
    "Why does bread go stale?",
    "Write a Python function that counts the vowels in a word, and explain each of its lines.",
    "Translate into French: the harbour is quiet tonight. 🌙",
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    assert_computes_as_transformers(write_checkpoint(tmp_path, **VARIANTS[variant]))


def test_a_gpu_checks_the_layers_with_rope_and_those_without(tmp_path):
    outline = Checkpoint(write_checkpoint(tmp_path, **FAMILIES["smollm3"])).outline
    samples = Samples(proportions(outline, ALONE), torch.device("cpu"), torch.float32)

    assert [heads.rope is None for _, heads, _, _ in samples.rotate_and_cache()] == [False, True]


@pytest.mark.parametrize("layout", TIED_LAYOUTS)
def test_tied_tables_are_read_as_transformers_reads_them(tmp_path, layout):
    path = write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    table = tensors.pop(EMBEDDING)
    save_file(TIED_LAYOUTS[layout](tensors, table), path, {"format": "pt"})

    assert_computes_as_transformers(tmp_path)
    assert StoredWeights(Checkpoint(tmp_path)).has_own_head() == (layout == "both, different")


@pytest.mark.parametrize("named", [False, True])
def test_of_several_sets_of_weights_the_one_that_transformers_takes_is_read(tmp_path, named):
    write_checkpoint(tmp_path, seed=1, shards=2)
    write_checkpoint(tmp_path, seed=2)
    if named:
        (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
        write_checkpoint(tmp_path, seed=3, transformers_weights="tuned.safetensors")

    assert_computes_as_transformers(tmp_path)


def assert_computes_as_transformers(folder):
    sequences = random_tokens(70)
    Checkpoint(folder).check_weights()
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(sequences)).logits

    assert isinstance(Checkpoint(folder).outline, Architecture)
    for kernels in (CpuKernels(), TorchKernels()):
        np.testing.assert_allclose(logits_of(load(folder, kernels), sequences), expected, atol=2e-4)


@pytest.mark.weights
def test_real_weights_give_the_greedy_tokens_of_transformers_alone_and_batched():
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for name in [*files, "model.safetensors"]:  # by name, as a mirror may not list a commit's files
        folder = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    requests, expected = [], {}
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        generated = theirs.generate(**inputs, do_sample=False, max_new_tokens=20)
        expected[question] = generated[0, len(prompt) :].tolist()
        requests.append(Request(question, prompt, max_tokens=20))

    batched = answers(make_engine(folder), *requests)
    engine = make_engine(folder)
    for request in requests:
        alone = answers(engine, request)[request.id]
        assert alone.tokens == batched[request.id].tokens == expected[request.id]
        assert alone.text == tokenizer.decode(alone.tokens, skip_special_tokens=True)
