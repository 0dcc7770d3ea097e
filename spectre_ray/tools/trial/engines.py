"""Loads a trial's two models side by side, and has them follow a script."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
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
from spectre_ray.kernels.interface import EXACT, Fp8Scheme, Kernels, LayerCache, Quantization
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.decoder import Decoder
from spectre_ray.models.fields import ModelError
from spectre_ray.tools.trial.shapes import RandomWeights, Shapes
from spectre_ray.tools.trial.timing import SPARE_TOKENS


class Models(NamedTuple):
    target: Loaded
    drafter: Loaded
    limits: Limits  # with the KV blocks that each has memory for
    lone_blocks: int  # that the target would have, with the drafter on another GPU


def load_pair(shapes: Shapes, gpu: Gpu | None) -> Models:
    target, drafter = (Architecture.from_config(each) for each in (shapes.target, shapes.drafter))
    limits = _limits(shapes, gpu)
    lone_blocks = limits.kv_blocks
    if gpu:
        both, lone_blocks = (_fitting(each, shapes, gpu) for each in ([target, drafter], [target]))
        limits = replace(limits, kv_blocks=min(limits.kv_blocks, both))
    loads = [_load(each, shapes, gpu, limits, Setup()) for each in (target, drafter)]
    blocks = min(loaded.passes.kv_blocks for loaded in loads)
    return Models(loads[0], loads[1], replace(limits, kv_blocks=blocks), lone_blocks)


def load_target(shapes: Shapes, gpu: Gpu, setup: Setup, fp8: Fp8Scheme | None) -> Loaded:
    """With only enough KV for passes that have no context."""
    blocks = max(shapes.batches) + blocks_for(max(shapes.pass_tokens))
    limits = replace(_limits(shapes, gpu), kv_blocks=blocks)
    return _load(Architecture.from_config(shapes.target), shapes, gpu, limits, setup, fp8)


def scripted_engines(models: Models, script: Script, tokens: int) -> tuple[Engine, Engine]:
    """Their pools claim to hold that many tokens in any case, as nothing reads meaning into KV."""
    words = {f"t{i}": i for i in range(models.target.passes.vocab_size)}
    tokenizer, blocks = Tokenizer(WordLevel(words, "t0")), models.limits.kv_blocks
    limits = replace(models.limits, kv_blocks=max(blocks, blocks_for(tokens)))
    target, drafter = (
        Engine(_Dubbed(loaded.runner, script, blocks), tokenizer, frozenset(), limits)
        for loaded in (models.target, models.drafter)
    )
    return target, drafter


def _limits(shapes: Shapes, gpu: Gpu | None) -> Limits:
    window, running = shapes.target["max_position_embeddings"], max(shapes.batches)
    blocks = running * blocks_for(window)
    return Limits(window, blocks, running, max(shapes.pass_tokens), free_tokens(bool(gpu)))


def _fitting(models: list[Architecture], shapes: Shapes, gpu: Gpu) -> int:
    """KV blocks for each of them."""
    weights, tokens = (
        sum(m.parameters for m in models) * shapes.dtype.itemsize,
        max(shapes.pass_tokens),
    )
    room = kv_room(gpu.memory(), 1) - weights
    room -= sum(gpu_working_bytes(model, shapes.dtype, tokens) for model in models)
    block_bytes = sum(kv_block_bytes(model, Device.CUDA, shapes.dtype, 1) for model in models)
    if room < block_bytes * blocks_for(shapes.long_context + SPARE_TOKENS):
        raise ModelError(f"{weights / 2**30:.0f} GiB of weights do not fit on this GPU; try --tiny")
    return room // block_bytes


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


class _RandomDecoder(Decoder):
    def new_cache(self, blocks: int) -> list[LayerCache]:
        """A GPU multiplies zeros faster than it does real values."""
        cache = super().new_cache(blocks)
        for part in (part for layer in cache for part in (layer.keys, layer.values)):
            torch.as_tensor(part).normal_()
        return cache


def _load(
    shape: Architecture,
    shapes: Shapes,
    gpu: Gpu | None,
    limits: Limits,
    setup: Setup,
    fp8: Fp8Scheme | None = None,
) -> Loaded:
    def build(kernels: Kernels, quantization: Quantization = EXACT) -> Decoder:
        weights = RandomWeights(kernels.device, shapes.dtype, fp8)
        return _RandomDecoder(shape, weights, kernels, limits.max_model_len, quantization)

    if gpu:
        setup = replace(setup, device=Device.CUDA, dtype=shapes.dtype, allow_slow_kernels=True)
        loaded = load_on_gpu(gpu, shape, build, setup, limits, fp8=fp8)
    else:
        passes = Passes(build(CpuKernels()), limits.kv_blocks)
        loaded = Loaded(passes, CpuRunner(passes), {})
    warm_up(loaded.runner)
    return loaded
