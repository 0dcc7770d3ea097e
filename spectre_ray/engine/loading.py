"""Builds a warm engine from a checkpoint."""

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.runner import Runner
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.llama import Llama


def load_engine(checkpoint: Checkpoint, kernels: Kernels, limits: Limits) -> Engine:
    runner = Runner(Llama(checkpoint, kernels, limits.max_model_len), limits.kv_blocks)
    runner.warm_up()
    return Engine(runner.step, checkpoint.tokenizer(), checkpoint.end_tokens, limits)
