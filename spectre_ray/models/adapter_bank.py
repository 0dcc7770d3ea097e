"""The adapters that a rank holds in memory, each in a numbered LoRA slot."""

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
from spectre_ray.models.matrices import Stack, layer_matrices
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
        self, shape: Architecture, kernels: Kernels, ranks: Ranks, slots: int, max_rank: int
    ) -> None:
        self.slots = slots
        self._shape, self._kernels, self._ranks, self._max_rank = shape, kernels, ranks, max_rank
        self._sizes = projections(shape)
        self._shares: dict[Projection, _Share] = {}

    def adapted(self, index: int, layer: Layer) -> Layer:
        """The layer, with empty slots beside each of its projections."""
        (attention, mlp), stacks = layer, layer_matrices(self._shape, index).adaptable
        qkv, output, *of_mlp = (self._beside(index, stack) for stack in stacks)
        if isinstance(mlp, Mlp):
            gate_up, down = of_mlp
            mlp = replace(mlp, adapters=(gate_up, down))
        return replace(attention, adapters=(qkv, output)), mlp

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

    def install(self, slot: int, factors: Sequence[Floats]) -> None:
        """Never during a pass. Slots count from 1."""
        for projection, a, b in zip(self._sizes, factors[::2], factors[1::2], strict=True):
            stored, outputs, inputs = self._shares[projection]
            for table, factor in ((stored.a, a[:, inputs]), (stored.b, b[:, outputs])):
                rows = torch.as_tensor(table)[slot - 1]
                rows[len(factor) : stored.ranks[slot - 1]] = 0
                rows[: len(factor), : factor.shape[1]] = torch.from_numpy(factor)
            stored.ranks[slot - 1] = len(a)

    def _beside(self, layer: int, stack: Stack) -> tuple[LowRank, ...]:
        column, tables = 0, []
        for name in stack.shapes:
            outputs, inputs = own = stack.share(name, self._ranks)
            columns = range(column, column := column + len(outputs))
            a, b = (
                self._kernels.factors(self.slots, self._max_rank, len(axis))
                for axis in (inputs, outputs)
            )
            tables.append(LowRank(a, b, np.zeros(self.slots, np.int32), len(inputs), columns))
            cuts = (slice(axis.start, axis.stop) for axis in own)
            self._shares[Projection(layer, name)] = _Share(tables[-1], *cuts)
        return tuple(tables)
