"""Loads a trial's two models side by side, with KV pools of equal length."""

from collections.abc import Callable
from dataclasses import replace

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from spectre_ray.engine.concluding import conclude
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import Loaded, kv_room, load_on_gpu
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Outcome, Pick
from spectre_ray.engine.runner import Runner
from spectre_ray.engine.setup import (
    Device,
    Setup,
    free_tokens,
    gpu_working_bytes,
    kv_block_bytes,
)
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.decoder import Decoder
from spectre_ray.models.fields import ModelError
from spectre_ray.trial.script import Script, scripted
from spectre_ray.trial.shapes import RandomWeights, Shapes
from spectre_ray.trial.timing import SPARE_TOKENS

_BATCH_TOKENS = 1024


def load_pair(shapes: Shapes, gpu: Gpu | None, script: Script) -> tuple[Engine, Engine, int]:
    """The target, the drafter, and the KV blocks that each has memory for.

    Their pools claim to hold the largest batch in any case, since nothing reads meaning into KV.
    """
    models = [Architecture.from_config(config) for config in (shapes.target, shapes.drafter)]
    window, running = models[0].max_positions, max(shapes.batches)
    blocks = running * blocks_for(window)
    if gpu:
        weights = sum(model.parameters for model in models) * shapes.dtype.itemsize
        room = kv_room(gpu.memory(), 1) - weights
        room -= sum(gpu_working_bytes(model, shapes.dtype, _BATCH_TOKENS) for model in models)
        block_bytes = sum(kv_block_bytes(model, Device.CUDA, shapes.dtype, 1) for model in models)
        if (blocks := min(blocks, room // block_bytes)) < 1:
            raise ModelError(f"{weights / 2**30:.0f} GiB of weights do not fit on this GPU")
    limits = Limits(window, blocks, running, _BATCH_TOKENS, free_tokens(bool(gpu)))
    loads = [_load(model, shapes, gpu, limits) for model in models]
    blocks = min(loaded.passes.kv_blocks for loaded in loads)
    claimed = max(blocks, running * blocks_for(shapes.context + SPARE_TOKENS))
    tokenizer = Tokenizer(WordLevel({f"t{i}": i for i in range(models[0].vocab_size)}, "t0"))

    def engine(loaded: Loaded, outcome_of: Callable[[Pick], Outcome]) -> Engine:
        runner = Runner(loaded.passes, loaded.conclude)
        runner.warm_up()
        step = scripted(runner.step, outcome_of, blocks)
        return Engine(
            step, tokenizer, frozenset(), replace(limits, kv_blocks=claimed), loaded.fallbacks
        )

    return engine(loads[0], script.verify), engine(loads[1], script.draft), blocks


def _load(shape: Architecture, shapes: Shapes, gpu: Gpu | None, limits: Limits) -> Loaded:
    def build(kernels: Kernels, int8: bool = False) -> Decoder:
        return Decoder(
            shape, RandomWeights(kernels.device, shapes.dtype), kernels, limits.max_model_len
        )

    if gpu:
        return load_on_gpu(gpu, shape, build, Setup(Device.CUDA, shapes.dtype), limits)
    return Loaded(Passes(build(CpuKernels()), limits.kv_blocks), conclude, {})
