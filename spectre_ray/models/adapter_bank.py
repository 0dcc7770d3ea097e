"""The adapters that a rank holds in memory, each in a numbered seat."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spectre_ray.kernels.interface import Attention, Experts, Floats, Kernels, LowRank, Mlp
from spectre_ray.models.adapter import Adapter, Projection, projections
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.fields import ModelError
from spectre_ray.models.ranks import Ranks
from spectre_ray.models.tensors import read_tensor

Layer = tuple[Attention, Mlp | Experts]


class AdapterWeights(NamedTuple):
    factors: list[Floats]  # for each projection [rank, inputs], and then [rank, outputs]
    digest: bytes  # of those, which keeps its KV apart in the prefix cache


class _Share(NamedTuple):
    """This rank's part of a projection."""

    stored: LowRank
    outputs: slice
    inputs: slice


class AdapterBank:
    def __init__(
        self, shape: Architecture, kernels: Kernels, ranks: Ranks, seats: int, max_rank: int
    ) -> None:
        self.seats = seats
        self._shape, self._kernels, self._ranks, self._max_rank = shape, kernels, ranks, max_rank
        self._sizes = projections(shape)
        self._shares: dict[Projection, _Share] = {}

    def adapted(self, index: int, layer: Layer) -> Layer:
        """The layer, with empty seats beside each of its projections."""
        (attention, mlp), shape, size = layer, self._shape, self._shape.head_dim
        queries, keys = (
            slice(own.start * size, own.stop * size)
            for own in map(self._ranks.share, (shape.heads, shape.kv_heads))
        )
        hidden, own = slice(0, shape.hidden_size), self._ranks.share(shape.mlp_size)
        width = slice(own.start, own.stop)
        qkv = self._stack(index, hidden, q=queries, k=keys, v=keys)
        attention = replace(attention, adapters=(qkv, self._stack(index, queries, o=hidden)))
        if isinstance(mlp, Mlp):
            gate_up = self._stack(index, hidden, gate=width, up=width)
            mlp = replace(mlp, adapters=(gate_up, self._stack(index, width, down=hidden)))
        return attention, mlp

    def read(self, folder: str) -> AdapterWeights:
        """On any thread."""
        updates = Adapter(Path(folder)).updates(self._shape, self._max_rank)
        factors, digest = [], hashlib.sha256()
        for projection, (outputs, inputs) in self._sizes.items():
            pair = torch.empty(0, inputs), torch.empty(0, outputs)
            if update := updates.get(projection):
                a, b = (read_tensor(stored).float() for stored in update[:2])
                pair = a, (update.scale * b).T.contiguous()
                dtype = self._kernels.dtype  # on a GPU, an infinity would reach every token
                if not all(each.to(dtype).isfinite().all() for each in pair):
                    raise ModelError(
                        f"the factors of {update.b.name} are not all finite in {dtype}"
                    )
            for factor in pair:
                factors.append(factor.numpy())
                digest.update(b"%d," % len(factor))
                digest.update(factors[-1].data)
        return AdapterWeights(factors, digest.digest())

    def install(self, seat: int, factors: Sequence[Floats]) -> None:
        """Never during a pass. Seats count from 1."""
        for projection, a, b in zip(self._sizes, factors[::2], factors[1::2], strict=True):
            stored, outputs, inputs = self._shares[projection]
            for table, factor in ((stored.a, a[:, inputs]), (stored.b, b[:, outputs])):
                rows = torch.as_tensor(table)[seat - 1]
                rows[len(factor) : stored.ranks[seat - 1]] = 0
                rows[: len(factor), : factor.shape[1]] = torch.from_numpy(factor)
            stored.ranks[seat - 1] = len(a)

    def _stack(self, layer: int, inputs: slice, **parts: slice) -> tuple[LowRank, ...]:
        """For projections that are stored as one matrix."""
        column, stack = 0, []
        for name, outputs in parts.items():
            columns = range(column, column := column + outputs.stop - outputs.start)
            a, b = (
                self._kernels.factors(self.seats, self._max_rank, width)
                for width in (inputs.stop - inputs.start, len(columns))
            )
            ranks = np.zeros(self.seats, np.int32)
            stack.append(LowRank(a, b, ranks, inputs.stop - inputs.start, columns))
            self._shares[Projection(layer, name)] = _Share(stack[-1], outputs, inputs)
        return tuple(stack)
