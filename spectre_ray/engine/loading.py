"""Builds a warm engine from a checkpoint."""

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.runner import Runner
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.llama import Llama


def load_engine(
    checkpoint: Checkpoint, kernels: Kernels, limits: Limits, int8_copy: bool = False
) -> Engine:
    """`int8_copy` is a second set of weights, for drafting."""
    model = Llama(checkpoint, kernels, limits.max_model_len)
    copy = Llama(checkpoint, kernels, limits.max_model_len, int8=True) if int8_copy else None
    runner = Runner(model, limits.kv_blocks, copy)
    runner.warm_up()
    return Engine(runner.step, checkpoint.tokenizer(), checkpoint.end_tokens, limits)
