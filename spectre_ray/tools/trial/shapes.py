"""The models of a trial: real shapes, random weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.interface import FP8_GROUP, Fp8, Fp8Scheme, Quantized
from spectre_ray.models.matrices import MatrixPart


class Shapes(NamedTuple):
    name: str
    target: dict[str, Any]  # as in config.json
    drafter: dict[str, Any]
    dtype: Dtype
    batches: tuple[int, ...]
    context: int
    long_context: int  # which is run with the largest batch that fits
    pass_tokens: tuple[int, ...]


def _qwen3(hidden: int, mlp: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
    } | others


_SMALL = {
    "vocab_size": 4096,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}

QWEN3 = Shapes(
    "Qwen3-32B's and -0.6B's shapes",
    _qwen3(5120, 25_600, 64, 64),
    _qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    Dtype.BFLOAT16,
    batches=(1, 16, 64, 128),
    context=512,
    long_context=4000,
    pass_tokens=(1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048),
)
TINY = Shapes(
    "tiny shapes",
    _qwen3(128, 512, 4, 4, **_SMALL),
    _qwen3(32, 64, 1, 2, tie_word_embeddings=True, **_SMALL),
    Dtype.BFLOAT16,
    batches=(1, 4),
    context=40,
    long_context=100,
    pass_tokens=(1, 4, 16, 40),
)


class RandomWeights:
    def __init__(self, device: torch.device, dtype: Dtype, fp8: Fp8Scheme | None = None) -> None:
        self._device, self._dtype, self._fp8 = device, getattr(torch, dtype), fp8

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        weight = torch.ones([len(axis) for axis in part], device=self._device, dtype=self._dtype)
        return weight if len(shape) == 1 else weight.normal_(std=0.02)

    def fp8_groups(self, name: str, part: tuple[range, ...]) -> int:
        return (
            len(part[1]) // FP8_GROUP
            if self._fp8 and self._fp8.is_grouped
            else int(bool(self._fp8))
        )

    def read_fp8(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Fp8:
        values = self.read(name, shape, part).mul_(1024).to(torch.float8_e4m3fn)
        size = len(values), self.fp8_groups(name, part)
        return Fp8(values, torch.full(size, 1 / 1024, device=self._device))

    def stay_quantized(self, matrices: Sequence[Sequence[MatrixPart]]) -> bool:
        return False

    def read_quantized(self, part: MatrixPart) -> Quantized:
        raise NotImplementedError("random weights are never integers")

    def common_dtype(self, matrices: Sequence[Sequence[MatrixPart]]) -> torch.dtype | None:
        return None

    def has_own_head(self) -> bool:
        return False
