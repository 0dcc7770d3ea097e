"""The `Kernels` interface over torch tensors, on a GPU with Triton's operations or anywhere with
the reference's."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import Attention, Experts, Heads, LayerCache, Mlp, Norm
from spectre_ray.kernels.reference import REFERENCE, Matrix, Ops
from spectre_ray.kernels.rounding import to_int8


def pinned(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to `device` without waiting for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(values, device).to(device, non_blocking=True)


def staged(batch: Batch, device: torch.device) -> Batch:
    return Batch.view(upload(batch.flatten(batch.extent), device), batch.extent)


class TorchKernels:
    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        ops: Ops = REFERENCE,
    ) -> None:
        self.device, self.dtype, self.ops = torch.device(device), dtype, ops

    def matrix(self, weight: Tensor, int8: bool = False) -> Matrix:
        if int8:
            return Matrix(*to_int8(weight.to(self.device).contiguous()))
        return Matrix(weight.to(self.device, self.dtype, copy=True).contiguous())

    def matrices(self, weights: Iterable[Tensor], count: int, int8: bool = False) -> Matrix:
        stacks: list[Tensor] = []
        for index, weight in enumerate(weights):
            parts = [part for part in self.matrix(weight, int8) if part is not None]
            stacks = stacks or [part.new_empty(count, *part.shape) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part
        return Matrix(*stacks)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache:
        shape = 2, blocks * BLOCK_TOKENS, kv_heads, head_dim
        return LayerCache(*torch.zeros(shape, device=self.device, dtype=self.dtype))

    def stage(self, batch: Batch) -> Batch:
        return batch if isinstance(batch.tokens, Tensor) else staged(batch, self.device)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return table.rows(tokens).to(self.dtype)

    def attention(self, x: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> Tensor:
        qkv = self._linear(self.ops.normalise(x, layer.norm), layer.qkv)
        return self._linear(self.attend(qkv, layer.heads, cache, batch), layer.output)

    def mlp(self, x: Tensor, layer: Mlp) -> Tensor:
        gate_up = self._linear(self.ops.normalise(x, layer.norm), layer.gate_up)
        return self._linear(self.ops.gate(gate_up), layer.down)

    def experts(self, x: Tensor, layer: Experts) -> Tensor:
        x = self.ops.normalise(x, layer.norm)
        choices, shares = self.ops.route(self._linear(x, layer.router), layer.top_k, layer.rescales)
        return self.ops.mix_experts(x, choices, shares, layer.gate_up, layer.down)

    def logits(self, x: Tensor, rows: Tensor, norm: Norm, head: Matrix, outputs: int) -> Tensor:
        return self._linear(self.ops.normalise(x[rows], norm), head)

    def project(self, x: Tensor, weight: Matrix, outputs: int) -> Tensor:
        return self._linear(x.contiguous(), weight)

    def attend(self, qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch) -> Tensor:
        queries = self.ops.rotate_and_cache(qkv, heads, cache, batch)
        return self.ops.attend(queries, heads.window, cache, batch)

    def _linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.scales is None:
            return linear(x, weight.values)
        return self.ops.int8_linear(x, weight)
