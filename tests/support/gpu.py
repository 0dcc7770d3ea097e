"""Runs the GPU's code on a CPU, under Triton's interpreter, or on a GPU if there is one."""

from functools import partial

import torch

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import load_on_gpu
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.setup import Device, Dtype, Setup
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.models.checkpoint import Checkpoint

GIB = 1 << 30
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class FakeGpu:
    """As on a real one, recording runs nothing, and a replay is told nothing."""

    device = DEVICE

    def __init__(self, memory=None):
        self.waits, self.replays = 0, 0
        self._memory = memory or Memory(8 * GIB, 8 * GIB, 0)
        self._real = Gpu() if DEVICE.type == "cuda" else None

    def memory(self):
        return self._memory

    def wait(self):
        self.waits += 1
        if self._real:
            self._real.wait()

    def recorder(self):
        record = self._real.recorder() if self._real else lambda work: work
        return lambda work: partial(self._replay, record(work))

    def _replay(self, replay):
        self.replays += 1
        replay()


def gpu_engine(folder, gpu, kv_blocks=16, **setup):
    checkpoint, limits = Checkpoint(folder), Limits(128, kv_blocks, 7, max_batch_tokens=8)
    build = partial(load_model, checkpoint, max_positions=limits.max_model_len)
    setup = Setup(Device.CUDA, Dtype.FLOAT32, **setup)
    loaded = load_on_gpu(gpu, checkpoint.outline, build, setup, limits)
    limits = Limits(128, loaded.passes.kv_blocks, 7, max_batch_tokens=12)  # past the last graph
    return Engine(
        loaded.runner, checkpoint.tokenizer(), checkpoint.end_tokens, limits, loaded.fallbacks
    )
