"""What each `quantization` costs SmolLM2-1.7B in perplexity, beside llama.cpp's at that width.

With no fleet: python -m benchmarks.perplexity ARTICLES.jsonl [FOLDER]

FOLDER has `llama-perplexity`, and the model as 1.7B.gguf, 1.7B-Q8_0.gguf and 1.7B-Q4_0.gguf. The
method is that program's: the articles are joined and cut into chunks, and each one's second half is
scored.
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from spectre_ray.engine.loading import load_model
from spectre_ray.engine.slots import Reals, blocks_for
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.interface import Quantization
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools.measurement import mean_interval, spell
from spectre_ray.tools.prompts import load_dataset

CHUNKS, TOKENS = 16, 256
PEERS = {Quantization.W8A8: "1.7B-Q8_0", Quantization.W4A8: "1.7B-Q4_0"}


def ours(checkpoint: Checkpoint, text: str, quantization: Quantization) -> Reals:
    """Each chunk's mean loss."""
    tokens, blocks = checkpoint.tokenizer().encode(text).ids, list(range(blocks_for(TOKENS)))
    model = load_model(checkpoint, CpuKernels(2), quantization, max_positions=TOKENS)
    cache, losses = model.new_cache(len(blocks)), []
    for chunk in np.reshape(tokens[: CHUNKS * TOKENS], (CHUNKS, TOKENS)).tolist():
        logits = model.forward(
            Batch.of([Run(chunk, 0, blocks)], range(TOKENS // 2, TOKENS - 1)), cache
        )
        following = torch.tensor(chunk[TOKENS // 2 + 1 :])
        losses.append(float(torch.nn.functional.cross_entropy(torch.tensor(logits), following)))
    return np.array(losses)


def theirs(folder: Path, text: str, model: str) -> Reals:
    """It prints the perplexity so far after each chunk."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        options = f"-t 2 -c {TOKENS} -b {TOKENS} --chunks {CHUNKS} --no-escape --offline".split()
        command = [f"{folder}/llama-perplexity", "-m", f"{folder}/{model}.gguf", "-f", file.name]
        output = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    so_far = np.log(list(map(float, re.findall(r"\[\d+\]([\d.]+)", output.stdout))))
    losses: Reals = np.diff(so_far * np.arange(1, CHUNKS + 1), prepend=0)
    return losses


def change(before: Reals, after: Reals) -> str:
    """A chunk is one sample, since its tokens share a subject and their errors."""
    ends = mean_interval([(each, 1) for each in (after - before).tolist()])
    interval = (math.expm1(ends[0]), math.expm1(ends[1])) if ends else None
    return f"{math.expm1((after - before).mean()):+.2%} {spell(interval, '+.2%')}"


def main(path: Path, folder: Path | None = None) -> None:
    checkpoint = Checkpoint.fetch("HuggingFaceTB/SmolLM2-1.7B-Instruct", weights=True)
    text = "\n\n".join(prompt.messages[-1]["content"] for prompt in load_dataset(path))
    exact = ours(checkpoint, text, Quantization.NONE)
    print(f"Exact weights: perplexity {math.exp(exact.mean()):.3f}", flush=True)
    if folder:
        print(f"The peer's F16: {change(exact, theirs(folder, text, '1.7B'))}", flush=True)
    for quantization in list(Quantization)[1:]:
        losses = ours(checkpoint, text, quantization)
        line = f"{quantization}: {change(exact, losses)}"
        if folder and quantization in PEERS:
            peers = theirs(folder, text, PEERS[quantization])
            line += f"; the peer: {change(exact, peers)}; ours over that: {change(peers, losses)}"
        print(line, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
