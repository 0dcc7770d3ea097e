"""Runs whole sequences through a decoder, in whatever passes a test asks for.

As a program, `passes CHECKPOINT OUT.npz` records what another process computes and compiles.
"""

import sys
from pathlib import Path

import numpy as np
from numba.core import event

from spectre_ray.engine.loading import load_model
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.kernels.isa import HOST
from spectre_ray.models.checkpoint import Checkpoint

ODD_SIZES = {
    "vocab_size": 301,
    "hidden_size": 70,
    "intermediate_size": 107,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 38,
}


def load(folder, kernels, quantization=EXACT):
    return load_model(Checkpoint(folder), kernels, quantization, max_positions=256)


def random_tokens(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(259, size=length).tolist() for length in lengths]


def logits_of(model, sequences, chunk=256, shuffle=0):
    """Every token's logits, by sequence. A pass takes `chunk` tokens of each unfinished one."""
    width = blocks_for(max(map(len, sequences)))
    blocks = np.random.default_rng(shuffle).permutation(len(sequences) * width)
    tables, cache = blocks.astype(np.int32).reshape(-1, width), model.new_cache(len(blocks))
    parts = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk):
        live = [i for i, tokens in enumerate(sequences) if len(tokens) > start]
        batch = Batch.of([Run(sequences[i][start : start + chunk], start, tables[i]) for i in live])
        logits = np.asarray(model.forward(batch, cache), np.float32)
        for i, part in zip(live, np.split(logits, batch.starts[1:-1]), strict=True):
            parts[i].append(part)
    return [np.concatenate(each) for each in parts]


def warm_model(folder):
    model = load(folder, CpuKernels(threads=2))
    warm_up(CpuRunner(Passes(model, kv_blocks=1)))
    return model


def sample_logits(model):
    """Over passes of every height from 1 to beyond the tallest tile."""
    sequences = random_tokens(70)
    return np.concatenate([logits_of(model, sequences, chunk)[0] for chunk in range(1, 15)])


if __name__ == "__main__":
    with event.install_recorder("numba:compile") as compiles:
        warm = warm_model(Path(sys.argv[1]))
    with event.install_recorder("numba:compiler_lock") as late:  # which loading takes too
        sample = sample_logits(warm)
    counts = {"compiles": len(compiles.buffer), "late": len(late.buffer)}
    np.savez(sys.argv[2], logits=sample, isa=HOST.name, **counts)
