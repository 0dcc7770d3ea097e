"""What `quantization: int8` costs SmolLM2-1.7B in perplexity, on the start of each prompt's text.

With no fleet: python -m benchmarks.perplexity PROMPTS.jsonl
"""

import math
import sys
from pathlib import Path

import torch

from spectre_ray.bench.dataset import load_dataset
from spectre_ray.bench.intervals import mean_interval, spell
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.models.checkpoint import Checkpoint

TOKENS = 256


def main(path: Path) -> None:
    checkpoint = Checkpoint.fetch("HuggingFaceTB/SmolLM2-1.7B-Instruct", weights=True)
    encode, kernels, blocks = checkpoint.tokenizer().encode, CpuKernels(2), blocks_for(TOKENS)
    texts = [encode(p.messages[-1]["content"]).ids[: TOKENS + 1] for p in load_dataset(path)]
    batches = [Batch.of([Run(text[:-1], 0, list(range(blocks)))]) for text in texts]
    following = torch.tensor([token for text in texts for token in text[1:]])

    def logprobs(int8: bool) -> torch.Tensor:
        model = load_model(checkpoint, kernels, int8, max_positions=TOKENS)
        cache = model.new_cache(blocks)
        return torch.cat([torch.tensor(model.forward(b, cache)) for b in batches]).log_softmax(1)

    exact, rounded = logprobs(False), logprobs(True)
    before, after = (-each.gather(1, following[:, None])[:, 0] for each in (exact, rounded))
    change = after - before
    # A text is one sample, since its tokens share a subject and their errors.
    by_text = torch.split(change, [len(text) - 1 for text in texts])
    ends = mean_interval([(float(each.sum()), len(each)) for each in by_text if len(each)])
    interval = (math.expm1(ends[0]), math.expm1(ends[1])) if ends else None
    print(
        f"{len(following)} tokens: perplexity {before.mean().exp():.3f}, with int8 "
        f"{after.mean().exp():.3f} or {change.mean().expm1():+.2%} {spell(interval, '+.2%')}; "
        f"KL divergence {(exact.exp() * (exact - rounded)).sum(1).mean():.4f}; "
        f"the same best token at {(exact.argmax(1) == rounded.argmax(1)).float().mean():.1%}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
