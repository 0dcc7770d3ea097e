"""How a model is to be run, and what that takes in memory. Imports no torch."""

from dataclasses import dataclass
from enum import StrEnum

from spectre_ray.engine.engine import Limits
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.kernels.interface import EXACT, Quantization
from spectre_ray.models.architecture import Outline

GPU_FILL = 0.92
"""Of a replica's share of a GPU. The rest is for CUDA's context, NCCL and fragmentation."""

GPU_FREE_TOKENS = 192
"""`Limits.free_tokens` on a GPU: about an H100's or H200's bf16 multipliers over its bandwidth."""

_GPU_RUNNING_REQUESTS, _GPU_BATCH_TOKENS = 128, 2048
_SAMPLER_BYTES = 512 << 20


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def itemsize(self) -> int:
        return 4 if self is Dtype.FLOAT32 else 2


@dataclass(frozen=True)
class Setup:
    device: Device = Device.CPU
    dtype: Dtype | None = None  # none is the checkpoint's
    quantization: Quantization = EXACT
    int8_copy: bool = False  # a second set of weights, for drafting
    lora_slots: int = 0
    max_adapter_rank: int = 0
    threads: int = 1
    gpu_share: float = 1.0
    allow_slow_kernels: bool = False
    fewest_kv_blocks: int = 1  # to start with, where a GPU has no room for all that are asked for


@dataclass(frozen=True)
class Rank:
    """One of the processes that share a model. Rank 0 listens for the others at `meeting`."""

    index: int
    count: int
    meeting: tuple[str, int]
    host: str  # its own
    visible_gpus: str | None = None
    gpu: int = 0  # among those

    @property
    def environment(self) -> dict[str, str]:
        """For its process, before torch is imported."""
        return {"CUDA_VISIBLE_DEVICES": self.visible_gpus} if self.visible_gpus else {}


def batch_limits(on_gpu: bool, running: int | None, tokens: int | None) -> tuple[int, int]:
    """`max_running_requests` and `max_batch_tokens`, with the device's default for a None."""
    tokens = tokens or (_GPU_BATCH_TOKENS if on_gpu else Limits.max_batch_tokens)
    usual = min(_GPU_RUNNING_REQUESTS, tokens - 1) if on_gpu else Limits.max_running_requests
    return running or usual, tokens


def free_tokens(on_gpu: bool) -> int:
    return GPU_FREE_TOKENS if on_gpu else Limits.free_tokens


def kv_block_bytes(model: Outline, device: Device, dtype: Dtype, ranks: int) -> int:
    """On each rank. A CPU keeps KV in fp32, so that its answers are exact."""
    itemsize = dtype.itemsize if device is Device.CUDA else 4
    return BLOCK_TOKENS * model.kv_values_per_token(ranks) * itemsize


def gpu_working_bytes(model: Outline, dtype: Dtype, max_batch_tokens: int) -> int:
    """A bound on what a pass and the graphs need beside weights and KV: most of it is logits."""
    values = 3 * model.vocab_size + 32 * model.hidden_size
    return max_batch_tokens * values * dtype.itemsize + _SAMPLER_BYTES
