"""A model that thinks as another does, in another vocabulary."""

import shutil

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import SPECIAL_TOKENS, byte_tokenizer, write_tokenizer


def reversed_twin(original, folder):
    """Its words have their ids in the opposite order."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    write_tokenizer(folder, byte_tokenizer(reverse=True))
    weights, first = load_file(original / "model.safetensors"), len(SPECIAL_TOKENS)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        order = [*range(first), *reversed(range(first, len(weights[name])))]
        weights[name] = weights[name][order]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
