"""Runs the GPU's code on a CPU, under Triton's interpreter, or on a GPU if there is one."""

from functools import partial

import torch
from torch import _scaled_mm as real_scaled_mm
from torch.nn.functional import scaled_dot_product_attention

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import load_on_gpu
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.setup import Device, Dtype, Setup
from spectre_ray.kernels.gpu import library
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.kernels.gpu.library import flash_attention as real_flash_attention
from spectre_ray.kernels.reference import REFERENCE
from spectre_ray.models.checkpoint import Checkpoint

GIB = 1 << 30
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_ops():
    """Those that a GPU can record. Where there is none, the reference spares the interpreter."""
    if DEVICE.type == "cpu":
        return REFERENCE
    from spectre_ray.kernels.gpu.ops import TRITON

    return TRITON


def flash_attention(q, k, v, starts, longest, window):
    """What torch's kernel is documented to compute, for a CPU, which has none."""
    theirs = real_flash_attention(
        *(t.to("meta") for t in (q, k, v)), [s.to("meta") for s in starts], longest, window
    )
    assert q.dtype in (torch.float16, torch.bfloat16), "it takes only 16 bits"
    assert [(s.dtype, int(s.diff().max())) for s in starts] == [(torch.int32, n) for n in longest]
    parts = []
    for query, key, value in zip(
        *(t.split(s.diff().tolist()) for t, s in zip((q, k, v), (*starts, starts[1]), strict=True)),
        strict=True,
    ):
        age = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
        heads = (t.float().transpose(0, 1) for t in (query, key, value))
        is_seen = (age >= 0) & (age < (window or len(key)))
        parts.append(scaled_dot_product_attention(*heads, is_seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts).to(theirs.dtype).view(theirs.shape)


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """Likewise. Torch's own description of the operation checks the layouts."""
    real_scaled_mm(*(t.to("meta") for t in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
    group = a.shape[1] // len(scale_b)
    left, right = scale_a.repeat_interleave(group, 1), scale_b.repeat_interleave(group, 0)
    return ((a.float() * left) @ (b.float() * right)).to(out_dtype)


def stand_in_for_cuda_libraries(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(library, "flash_attention", flash_attention)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


class FakeGpu:
    """As on a real one, recording runs nothing, and a replay is told nothing."""

    device, has_fp8, bandwidth = DEVICE, True, 1e12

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


def gpu_engine(folder, gpu, kv_blocks=16, dtype=Dtype.FLOAT32, **setup):
    checkpoint, limits = Checkpoint(folder), Limits(128, kv_blocks, 7, max_batch_tokens=8)
    build = partial(load_model, checkpoint, max_positions=limits.max_model_len)
    setup = Setup(Device.CUDA, dtype, **setup)
    loaded = load_on_gpu(gpu, checkpoint.outline, build, setup, limits, fp8=checkpoint.fp8)
    limits = Limits(128, loaded.passes.kv_blocks, 7, max_batch_tokens=12)  # past the last graph
    return Engine(
        loaded.runner,
        checkpoint.tokenizer(),
        checkpoint.end_tokens,
        limits,
        loaded.fallbacks,
        adapters=loaded.passes.lora_slots(),
    )
