"""Loads a trial's two models side by side, and has them follow a script."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import Script
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import Loaded, kv_room, load_on_gpu
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Picks, Plan, Runner
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.engine.setup import (
    Device,
    Setup,
    free_tokens,
    gpu_working_bytes,
    kv_block_bytes,
)
from spectre_ray.engine.slots import Slots, blocks_for
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.decoder import Decoder
from spectre_ray.models.fields import ModelError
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

    def engine(loaded: Loaded) -> Engine:
        warm_up(loaded.runner)
        runner = _Dubbed(loaded.runner, script, blocks)
        return Engine(
            runner, tokenizer, frozenset(), replace(limits, kv_blocks=claimed), loaded.fallbacks
        )

    return engine(loads[0]), engine(loads[1]), blocks


class _Dubbed:
    """Runs a pass in full, sampling included, and then gives the script's tokens: with random
    weights no draft would be right. Prefill is skipped, as only decoding is timed."""

    def __init__(self, runner: Runner, script: Script, kv_blocks: int) -> None:
        self.is_async, self.can_chain = runner.is_async, runner.can_chain
        self._runner, self._scripted, self._kv_blocks = runner, ScriptedRunner(script), kv_blocks
        self._tables = np.zeros((0, 0), np.int32)

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        if not plan.picks.any():
            return self._scripted.launch(slots, plan)
        finish_pass = self._runner.launch(self._folded(slots, plan), plan)
        finish_script = self._scripted.launch(slots, plan)

        def finish() -> Picks:
            finish_pass()
            return finish_script()

        return finish

    def _folded(self, slots: Slots, plan: Plan) -> Slots:
        """Blocks past those that there is memory for reuse the first."""
        if self._tables.shape != slots.blocks.shape:
            self._tables = np.zeros_like(slots.blocks)
        folded, held = copy(slots), (plan.slots, slice(slots.block_count[plan.slots].max()))
        folded.blocks, self._tables[held] = self._tables, slots.blocks[held] % self._kv_blocks
        return folded


def _load(shape: Architecture, shapes: Shapes, gpu: Gpu | None, limits: Limits) -> Loaded:
    def build(kernels: Kernels, int8: bool = False) -> Decoder:
        return Decoder(
            shape, RandomWeights(kernels.device, shapes.dtype), kernels, limits.max_model_len
        )

    if gpu:
        return load_on_gpu(gpu, shape, build, Setup(Device.CUDA, shapes.dtype), limits)
    passes = Passes(build(CpuKernels()), limits.kv_blocks)
    return Loaded(passes, CpuRunner(passes), {})
