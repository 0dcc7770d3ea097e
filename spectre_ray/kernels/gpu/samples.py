"""Small inputs for each operation, in a model's own proportions, that reach all its variants."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch, Extent, Run
from spectre_ray.kernels.interface import Heads, LayerCache, Norm
from spectre_ray.kernels.reference import Draws, route
from spectre_ray.kernels.torch_backend import TorchKernels

Arguments = tuple[Any, ...]

_SHORT_RUNS = [(0, 1), (31, 1), (32, 1), (0, 0), (30, 5), (3, 70)]  # (start, tokens)
_LONG_RUNS = [(300, 5), (127, 1)]  # which are split
_WIDTH = 144  # where a model's own would be too large, and would compile to the same


@dataclass(frozen=True)
class Proportions:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    bias: bool = False
    head_norm: bool = False
    rope: bool = True
    int8: bool = False
    experts: int = 0
    top_k: int = 0
    rescales: bool = True


class Samples:
    """Has a method for each field of `Ops`. It yields nothing if the model has no use for it."""

    def __init__(self, model: Proportions, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self._kernels = model, TorchKernels(device, dtype)
        self._generator = torch.Generator().manual_seed(0)

    def normalise(self) -> Iterator[Arguments]:
        width = self._model.hidden_size
        yield self._random(3, width), Norm(self._constant(width), 1e-5)

    def gate(self) -> Iterator[Arguments]:
        yield (self._random(3, 2 * 1040) * 4,)

    def int8_linear(self) -> Iterator[Arguments]:
        inputs = self._model.hidden_size
        for rows in (3, 70) * self._model.int8:
            yield (
                self._random(rows, inputs),
                self._kernels.matrix(self._weight(_WIDTH, inputs), True),
            )

    def rotate_and_cache(
        self, runs: Sequence[tuple[int, int]] = _SHORT_RUNS
    ) -> Iterator[Arguments]:
        model, (cache, batch) = self._model, self._paged(runs)
        width = (model.heads + 2 * model.kv_heads) * model.head_dim
        angles = self._constant(max(map(sum, runs)) + 1, model.head_dim // 2)
        heads = Heads(
            model.heads,
            self._constant(width) if model.bias else None,
            Norm(self._constant(2, model.head_dim), 1e-5) if model.head_norm else None,
            torch.stack([angles.cos(), angles.sin()], dim=1) if model.rope else None,
        )
        yield self._random(len(batch.tokens), width), heads, cache, batch

    def attend(self, *batches: Sequence[tuple[int, int]]) -> Iterator[Arguments]:
        for runs in batches or (_SHORT_RUNS, _LONG_RUNS):
            cache, batch = self._paged(runs)
            queries = self._random(len(batch.tokens), self._model.heads, self._model.head_dim)
            for window in (0, 2 * max(map(sum, runs)) // 3):
                yield queries * 2, window, cache, batch

    def route(self) -> Iterator[Arguments]:
        model = self._model
        if model.experts:
            yield self._random(5, model.experts), model.top_k, model.rescales

    def mix_experts(self) -> Iterator[Arguments]:
        if not (top_k := self._model.top_k):
            return
        experts = top_k + 2
        for int8 in {False, self._model.int8}:
            gate_up, down = (
                self._kernels.matrices((self._weight(*size) for _ in range(experts)), experts, int8)
                for size in ((2 * 48, _WIDTH), (_WIDTH, 48))
            )
            for rows in (1, 70):
                choices = route(self._random(rows, experts), top_k, rescales=True)
                yield self._random(rows, _WIDTH), *choices, gate_up, down

    def pick(self) -> Iterator[Arguments]:
        """Drafts that are accepted and rejected, and then samples with and without a floor."""
        logits, device = self._random(6, self._model.vocab_size) * 3, self._kernels.device
        best = logits.argmax(dim=1).tolist()
        columns = [
            ([0, 1, 2, 3, 5, 4], torch.int32),
            ([0, 0, 0, 0, -(2**62), 7], torch.int64),
            ([0, 0, 0, 0, 5, 0.7], torch.float32),
            ([-torch.inf] * 5 + [1], torch.float32),
            ([best[0], best[1] + 1, best[2], -1, -1, -1], torch.int32),
            ([0, 4, 5, 6], torch.int32),
        ]
        yield logits, Draws(*(torch.tensor(c, dtype=kind, device=device) for c, kind in columns))

    def _paged(self, runs: Sequence[tuple[int, int]]) -> tuple[LayerCache, Batch]:
        """A full cache, and a padded batch whose blocks are scattered over it."""
        width = max(map(sum, runs)) // BLOCK_TOKENS + 1
        blocks = torch.randperm(len(runs) * width, generator=self._generator).view(-1, width)
        tables = zip(runs, blocks.tolist(), strict=True)
        batch = Batch.of([Run([0] * count, start, table) for (start, count), table in tables])
        extent = Extent(len(batch.tokens) + 2, len(runs) + 1, width, len(batch.scored))
        flat = torch.from_numpy(batch.flatten(extent)).to(self._kernels.device)
        shape = blocks.numel() * BLOCK_TOKENS, self._model.kv_heads, self._model.head_dim
        return LayerCache(self._random(*shape), self._random(*shape)), Batch.view(flat, extent)

    def _constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device)

    def _random(self, *shape: int) -> Tensor:
        return self._constant(*shape).to(self._kernels.dtype)

    def _weight(self, outputs: int, inputs: int) -> Tensor:
        return self._random(outputs, inputs) / math.sqrt(inputs)
