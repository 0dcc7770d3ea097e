"""Runs the GPU's code on a CPU, under Triton's interpreter, or on a GPU if there is one."""

from dataclasses import replace
from functools import partial

import torch
from torch import _scaled_mm as real_scaled_mm
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime import interpreter

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_loading import load_on_gpu
from spectre_ray.engine.group import Group
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.setup import Device, Dtype, Setup
from spectre_ray.kernels.gpu import library
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.kernels.gpu.library import flash_attention as real_flash_attention
from spectre_ray.kernels.reference import REFERENCE, Ops
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.ranks import ALONE
from tests.support.capture import as_kernel, record

GIB = 1 << 30
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_ops():
    """Those that a GPU can record. Where there is none, the reference spares the interpreter."""
    if DEVICE.type == "cpu":
        return Ops(*map(as_kernel, REFERENCE))
    from spectre_ray.kernels.gpu.ops import TRITON

    return TRITON


def flash_attention(q, k, v, lengths, window):
    """What torch's kernel computes, for a CPU, which has none. The limits are from its source."""
    on_meta = [t.to("meta") for t in (q, k, v, *lengths[:3])]
    theirs = real_flash_attention(*on_meta[:3], library.Lengths(*on_meta[3:], *lengths[3:]), window)
    query_starts, key_starts, contexts, most_queries, most_keys = lengths
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.shape[2] in range(8, 257, 8)
    assert all(t.dtype is torch.int32 and t.is_contiguous() for t in lengths[:3])
    assert len(query_starts) - 1 == len(key_starts) - 1 == len(contexts) > 0
    assert (query_starts.diff().max(), contexts.max()) == (most_queries, most_keys)
    assert (contexts <= key_starts.diff()).all()
    parts = []
    for query, first, count in zip(
        q.split(query_starts.diff().tolist()), key_starts[:-1], contexts.tolist(), strict=True
    ):
        age = torch.arange(count)[-len(query) :, None] - torch.arange(count)
        heads = (t.float().transpose(0, 1) for t in (query, k[first:][:count], v[first:][:count]))
        is_seen = (age >= 0) & (age < (window or count))
        parts.append(scaled_dot_product_attention(*heads, is_seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts).to(theirs.dtype).view(theirs.shape)


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """On "meta", torch checks the layouts as for CUDA. A CPU has its product only by rows."""
    real_scaled_mm(*(t.to("meta") for t in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
    if len(scale_b) == 1:
        return real_scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype)
    # What torch's source and cuBLAS's manual ask of scales for each 128 inputs.
    assert (scale_a.stride(), scale_b.stride()) == ((1, len(a)), (b.shape[1], 1))
    assert len(a) % 4 == scale_a.data_ptr() % 16 == scale_b.data_ptr() % 16 == 0
    left, right = scale_a.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0)
    return ((a.float() * left) @ (b.float() * right)).to(out_dtype)


if DEVICE.type == "cpu":
    library.flash_attention, torch._scaled_mm = as_kernel(flash_attention), as_kernel(scaled_mm)
    _launch = interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.run = as_kernel(_launch, has_result=False)
    # A third of the interpreter's time goes on overflow checks whose verdicts it throws away.
    _builder = interpreter.interpreter_builder
    _builder.options = replace(_builder.options, sanitize_overflow=False)


class FakeGpu:
    """Counts waits and replays. Where there is a real one, it does the work."""

    device, has_fp8, has_fp8_groups, bandwidth = DEVICE, True, True, 1e12

    def __init__(self, memory=None):
        self.waits, self.replays = 0, 0
        self._memory = memory or Memory(8 * GIB, 8 * GIB, 0)
        self._real = Gpu() if DEVICE.type == "cuda" else None
        if self._real:
            self.has_fp8, self.has_fp8_groups = self._real.has_fp8, self._real.has_fp8_groups

    def memory(self):
        return self._memory

    def wait(self):
        self.waits += 1
        if self._real:
            self._real.wait()

    def recorder(self):
        recorder = self._real.recorder() if self._real else record
        return lambda work: partial(self._replay, recorder(work))

    def _replay(self, replay):
        self.replays += 1
        replay()


def rank_on_a_cpu(index):
    """For a rank's own process. Gloo's sum stands for NCCL's, which a graph can hold."""
    from spectre_ray.kernels.gpu import ops

    torch.set_num_threads(1)
    ops.TRITON, Group.all_reduce = fast_ops(), as_kernel(Group.all_reduce)
    return FakeGpu()


def gpu_engine(folder, gpu, kv_blocks=16, dtype=Dtype.FLOAT32, ranks=ALONE, **setup):
    """A rank after the first follows instead."""
    checkpoint, limits = Checkpoint(folder), Limits(128, kv_blocks, 7, max_batch_tokens=8)
    build = partial(load_model, checkpoint, max_positions=limits.max_model_len, ranks=ranks)
    setup = Setup(Device.CUDA, dtype, **setup)
    loaded = load_on_gpu(gpu, checkpoint.outline, build, setup, limits, ranks, checkpoint.fp8)
    if ranks.index:
        loaded.passes.follow()
    limits = Limits(128, loaded.passes.kv_blocks, 7, max_batch_tokens=12)  # past the last graph
    return Engine(
        loaded.runner,
        checkpoint.tokenizer(),
        checkpoint.end_tokens,
        limits,
        loaded.fallbacks,
        adapters=loaded.passes.lora_slots(),
    )
