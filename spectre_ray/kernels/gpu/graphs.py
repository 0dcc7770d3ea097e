"""Replays small passes from CUDA graphs, since launching their kernels takes longer than they do.

A graph's sizes and addresses are fixed. So a batch is padded to the next size that has one, and
copied into a buffer that they all read.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch, Extent, Run
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.torch_backend import staged, upload

# From some 200 tokens on a pass is bound by arithmetic, and there padding adds a twelfth at most.
BUCKETS = (1, 2, 4, 8, *range(16, 384, 16), *range(384, 768, 32), *range(768, 1025, 64))
_MOST_ERROR = 0.1  # NCCL may round differently in a graph. Stale logits are off by all they have.


class Graphs:
    """Call `rehearse`, `record` and `check` in turn. Ranks must agree after each on going on."""

    def __init__(self, forward: Callable[[Batch], Tensor], gpu: Gpu, largest: Extent) -> None:
        self._forward, self._gpu = forward, gpu
        self._sizes = BUCKETS[: bisect_left(BUCKETS, largest.tokens) + 1]
        self._extents = [
            Extent(size, min(size, largest.sequences), largest.blocks, scored=size)
            for size in self._sizes
        ]
        length = self._extents[-1].offsets[-1]
        self._input = torch.zeros(length, dtype=torch.int32, device=gpu.device)
        self._views = {extent: Batch.view(self._input, extent) for extent in self._extents}
        self._output = torch.empty(0)
        self._replays: dict[Extent, Callable[[], None]] = {}

    def __call__(self, batch: Batch, tokens: Tensor | None = None) -> Tensor:
        """The logits are valid until the next call. `tokens` stand in for the batch's."""
        if (extent := self._extent_for(batch.extent)) is None:
            return self._forward(staged(batch, self._gpu.device, tokens))
        self._load(batch, extent)
        if tokens is not None:
            self._input[: len(tokens)] = tokens  # the first field
        self._replays[extent]()
        return self._output[: len(batch.scored)]

    def rehearse(self) -> None:
        """Compiles the kernels for every size, which must not happen while recording."""
        for extent in reversed(self._extents):
            self._load(Batch.of([Run([], 0, [0])]), extent)
            logits = self._forward(self._views[extent])
            if not len(self._output):
                self._output = torch.empty_like(logits)

    def record(self) -> None:
        record = self._gpu.recorder()
        for extent in reversed(self._extents):  # so that the rest fit in the memory of the first
            self._replays[extent] = record(partial(self._run, extent))

    def check(self, kv_blocks: int) -> None:
        """Replays each graph on tokens that it has not seen. Overwrites some of the cache."""
        errors = {}
        for extent in self._extents:
            count = min(extent.sequences, kv_blocks, 3)
            length = min(extent.tokens // count, BLOCK_TOKENS // 4)
            runs = [
                Run([(extent.tokens + i + j) % 16 for j in range(length)], 0, [i])
                for i in range(count)
            ]
            self._output.fill_(torch.nan)
            self._load(Batch.of(runs), extent)
            self._replays[extent]()
            expected = self._forward(self._views[extent])
            actual, expected = (each[: count * length].float() for each in (self._output, expected))
            is_token = expected != -torch.inf  # a rank may have columns past the vocabulary
            error, size = (each[is_token].norm() for each in (actual - expected, expected))
            errors[extent.tokens] = float(error / size.clamp(min=1e-30))
        for tokens, share in errors.items():  # only now, or a rank would leave the others mid-pass
            if not share < _MOST_ERROR:
                raise AssertionError(f"the logits of {tokens} tokens' graph are off by {share:.0%}")

    def _extent_for(self, needed: Extent) -> Extent | None:
        for extent in self._extents[bisect_left(self._sizes, needed.tokens) :]:
            if all(have >= need for have, need in zip(extent, needed, strict=True)):
                return extent
        return None

    def _load(self, batch: Batch, extent: Extent) -> None:
        """Only as wide a table as the batch has. What lies beside it in the buffer is not read."""
        narrow = extent._replace(blocks=batch.extent.blocks)
        (flat,), tables_at = upload(self._gpu.device, batch.flatten(narrow)), extent.offsets[-2]
        self._input[:tables_at] = flat[:tables_at]
        tables = self._views[extent].block_tables[:, : narrow.blocks]
        tables.copy_(flat[tables_at : tables_at + tables.numel()].view(tables.shape))

    def _run(self, extent: Extent) -> None:
        self._output[: extent.scored] = self._forward(self._views[extent])
