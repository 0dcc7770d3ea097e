"""The models of a trial: real shapes, random weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectre_ray.engine.setup import Dtype


class Shapes(NamedTuple):
    name: str
    target: dict[str, Any]  # as in config.json
    drafter: dict[str, Any]
    dtype: Dtype
    batches: tuple[int, ...]
    context: int
    long_batch: int  # which is run at the longest context that fits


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
    long_batch=32,
)
TINY = Shapes(
    "tiny shapes",
    _qwen3(128, 512, 4, 4, **_SMALL),
    _qwen3(32, 64, 1, 2, tie_word_embeddings=True, **_SMALL),
    Dtype.BFLOAT16,
    batches=(1, 4),
    context=40,
    long_batch=2,
)


class RandomWeights:
    def __init__(self, device: torch.device, dtype: Dtype) -> None:
        self._device, self._dtype = device, getattr(torch, dtype)

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        weight = torch.ones([len(axis) for axis in part], device=self._device, dtype=self._dtype)
        return weight if len(shape) == 1 else weight.normal_(std=0.02)

    def has_own_head(self) -> bool:
        return False
