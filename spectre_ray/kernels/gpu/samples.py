"""Small inputs for each operation, in a model's own proportions, that reach all its variants."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch, Extent, Run
from spectre_ray.kernels.gpu.library import PROMPT_TOKENS
from spectre_ray.kernels.interface import (
    EXACT,
    FP8_GROUP,
    Fp8,
    Fp8Scheme,
    Heads,
    LayerCache,
    Norm,
    Quantization,
    Weight,
)
from spectre_ray.kernels.reference import WHOLE, Draws, Penalties, route
from spectre_ray.kernels.torch_backend import TorchKernels, staged

Arguments = tuple[Any, ...]

_SHORT_RUNS = [(0, 1), (31, 1), (32, 1), (0, 0), (30, 5), (3, 70)]  # (start, tokens)
_LONG_RUNS = [(300, 5), (127, 1)]  # which are split
_PROMPT_RUNS = [(9, 1), (5, PROMPT_TOKENS), (0, 2)]
_MANY_RUNS = [(0, 0)] * 300 + [(40, 1), (7, 1)]  # more than a graph has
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
    fp8: Fp8Scheme | None = None
    experts: int = 0
    top_k: int = 0
    rescales: bool = True
    nope: bool = False  # some layers lack the RoPE that the others have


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
        inputs, fp8 = self._model.hidden_size, self._model.fp8
        for rows in (3, 70):
            if self._model.int8:
                weight = self._kernels.matrix(self._weight(_WIDTH, inputs), Quantization.INT8)
                yield self._random(rows, inputs), weight
            if fp8 and not fp8.rounds_activations:
                weight = self._kernels.matrix(self._fp8(_WIDTH, 5 * FP8_GROUP))
                yield self._random(rows, 5 * FP8_GROUP), weight

    def fp8_linear(self) -> Iterator[Arguments]:
        """FP8 holds these activations exactly, so that rounding them to it changes nothing."""
        for rows in (3, 70) * bool(self._model.fp8 and self._model.fp8.rounds_activations):
            x = (self._constant(rows, 5 * FP8_GROUP) * 64).to(torch.float8_e4m3fn).float()
            x[:, ::FP8_GROUP] = torch.finfo(torch.float8_e4m3fn).max
            x *= 2.0 ** -(6 + torch.arange(rows, device=x.device) % 3)[:, None]
            yield x.to(self._kernels.dtype), self._kernels.matrix(self._fp8(_WIDTH, x.shape[1]))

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
        if model.nope:
            yield self._random(len(batch.tokens), width), replace(heads, rope=None), cache, batch

    def attend(self, *batches: Sequence[tuple[int, int]]) -> Iterator[Arguments]:
        for runs in batches or (_SHORT_RUNS, _LONG_RUNS, _PROMPT_RUNS, _MANY_RUNS):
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
        kinds: list[tuple[Callable[[int, int], Weight], Quantization]] = [(self._weight, EXACT)]
        kinds += [(self._weight, Quantization.INT8)] * self._model.int8 + [
            (self._fp8, EXACT)
        ] * bool(self._model.fp8)
        for make, quantization in kinds:
            hidden, width = (2 * FP8_GROUP,) * 2 if make == self._fp8 else (_WIDTH, 48)
            gate_up, down = (
                self._kernels.matrices((make(*size) for _ in range(experts)), experts, quantization)
                for size in ((2 * width, hidden), (hidden, width))
            )
            for rows in (1, 70):
                choices = route(self._random(rows, experts), top_k, rescales=True)
                yield self._random(rows, hidden), *choices, gate_up, down

    def penalise(self) -> Iterator[Arguments]:
        """Tokens that repeat, some outside this rank's columns, and a row with none to count."""
        vocab_size, device = self._model.vocab_size, self._kernels.device
        history = torch.randint(-30, 3, (2500,), generator=self._generator).add(vocab_size).abs()
        history[::2] = torch.randint(vocab_size, (1250,), generator=self._generator)
        history[::7] -= vocab_size
        spans = torch.tensor([[0, 2300, 2500], [7, 7, 7], [9, 9, 60]])
        sizes = torch.tensor([[1.3, 0.5, 0.25], [2, 2, 2], [1, -1, 0.1]])
        tables = (each.to(device) for each in (history.int(), spans.int(), sizes))
        yield self._random(3, vocab_size) * 3, Penalties(*tables)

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
        draws = Draws(*(torch.tensor(c, dtype=kind, device=device) for c, kind in columns))
        yield logits, draws, WHOLE
        yield logits.float(), draws, WHOLE  # as they are once adjusted

    def _paged(self, runs: Sequence[tuple[int, int]]) -> tuple[LayerCache, Batch]:
        """A full cache, and a padded batch whose blocks are scattered over it."""
        width = max(map(sum, runs)) // BLOCK_TOKENS + 1
        filled = max(1, sum(count > 0 for _, count in runs))
        blocks = torch.randperm(filled * width, generator=self._generator).view(-1, width)
        tables = iter(blocks.tolist())
        batch = Batch.of(
            [Run([0] * n, start, next(tables) if n else [0] * width) for start, n in runs]
        )
        extent = Extent(len(batch.tokens) + 2, len(runs) + 1, width, len(batch.scored))
        padded = staged(Batch.view(batch.flatten(extent), extent), self._kernels.device)
        shape = blocks.numel() * BLOCK_TOKENS, self._model.kv_heads, self._model.head_dim
        return LayerCache(self._random(*shape), self._random(*shape)), padded

    def _constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device)

    def _random(self, *shape: int) -> Tensor:
        return self._constant(*shape).to(self._kernels.dtype)

    def _weight(self, outputs: int, inputs: int) -> Tensor:
        return self._random(outputs, inputs) / math.sqrt(inputs)

    def _fp8(self, outputs: int, inputs: int) -> Fp8:
        groups = inputs // FP8_GROUP if self._model.fp8 and self._model.fp8.is_grouped else 1
        scales = self._constant(outputs, groups).sigmoid() / math.sqrt(inputs)
        return Fp8(self._constant(outputs, inputs).to(torch.float8_e4m3fn), scales)
