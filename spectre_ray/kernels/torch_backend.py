"""The `Kernels` interface over torch tensors, on a GPU with Triton's operations or anywhere with
the reference's."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import (
    EXACT,
    Attention,
    Experts,
    Fp8,
    Fp8Scheme,
    Heads,
    LayerCache,
    LowRank,
    Mlp,
    Norm,
    Quantization,
    Quantized,
    Weight,
)
from spectre_ray.kernels.reference import REFERENCE, Matrix, Ops
from spectre_ray.kernels.rounding import dequantize, to_int8

_ALIGNMENT = 16  # bytes. Triton compiles a kernel anew for a pointer that is not a multiple.

T = TypeVar("T")


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """In one copy, which the host does not wait for."""
    *offsets, size = accumulate((a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays), initial=0)
    packed = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    on_host = packed.numpy()
    for offset, array in zip(offsets, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, on_host, offset)[...] = array
    packed = packed.to(device, non_blocking=True)
    return [
        packed[offset : offset + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for offset, array in zip(offsets, arrays, strict=True)
    ]


class Staged(Batch):
    """A batch on a device, whose lengths the host knows too. A graph's batch is not one."""

    on_host: Batch
    derived: dict[object, Any]

    def once(self, derive: Callable[["Staged"], T]) -> T:
        """For what every layer needs alike."""
        if derive not in self.derived:
            self.derived[derive] = derive(self)
        result: T = self.derived[derive]
        return result


def staged(batch: Batch, device: torch.device, tokens: Tensor | None = None) -> Staged:
    """`tokens` stand in for the batch's."""
    own, *others = upload(device, *batch)
    result = Staged(own if tokens is None else tokens, *others)
    result.on_host, result.derived = batch, {}
    return result


class TorchKernels:
    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        ops: Ops = REFERENCE,
        fp8: Fp8Scheme | None = None,
    ) -> None:
        self.device, self.dtype, self.ops = torch.device(device), dtype, ops
        self.has_fp8, self._rounds_to_fp8 = bool(fp8), bool(fp8 and fp8.rounds_activations)

    def matrix(self, weight: Weight, quantization: Quantization = EXACT) -> Matrix:
        if isinstance(weight, Fp8):
            parts = weight.values, weight.scales.T
            layout = torch.contiguous_format
            return Matrix(*(p.to(self.device, copy=True, memory_format=layout) for p in parts))
        assert not quantization.needs_cpu
        if isinstance(weight, Quantized):
            weight = dequantize(weight, self.dtype, self.device)
        if quantization is Quantization.INT8:
            steps, scales = to_int8(weight.to(self.device).contiguous())
            return Matrix(steps, scales[None])
        return Matrix(weight.to(self.device, self.dtype, copy=True).contiguous())

    def matrices(
        self, weights: Iterable[Weight], count: int, quantization: Quantization = EXACT
    ) -> Matrix:
        stacks: list[Tensor] = []
        for index, weight in enumerate(weights):
            parts = [part for part in self.matrix(weight, quantization) if part is not None]
            stacks = stacks or [part.new_empty(count, *part.shape) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part
        return Matrix(*stacks)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def factors(self, lora_slots: int, rank: int, width: int) -> Tensor:
        return torch.zeros(lora_slots, rank, width, device=self.device, dtype=self.dtype)

    def layer_cache(self, blocks: int, kv_heads: int, head_dim: int) -> LayerCache:
        shape = 2, blocks * BLOCK_TOKENS, kv_heads, head_dim
        return LayerCache(*torch.zeros(shape, device=self.device, dtype=self.dtype))

    def stage(self, batch: Batch) -> Batch:
        return batch if isinstance(batch.tokens, Tensor) else staged(batch, self.device)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return table.rows(tokens).to(self.dtype)

    def lora_mapping(self, batch: Batch, lora_slots: int) -> Tensor:
        is_own: Tensor = batch.adapters[:, None] == torch.arange(
            1, lora_slots + 1, device=self.device
        )
        return is_own

    def attention(
        self,
        x: Tensor,
        layer: Attention,
        cache: LayerCache,
        batch: Batch,
        lora_mapping: Tensor | None = None,
    ) -> Tensor:
        (first, second), x = layer.adapters, self.ops.normalise(x, layer.norm)
        mixed = self.attend(
            self._adapted(x, layer.qkv, first, lora_mapping), layer.heads, cache, batch
        )
        return self._adapted(mixed, layer.output, second, lora_mapping)

    def mlp(self, x: Tensor, layer: Mlp, lora_mapping: Tensor | None = None) -> Tensor:
        (first, second), x = layer.adapters, self.ops.normalise(x, layer.norm)
        hidden = self.ops.gate(self._adapted(x, layer.gate_up, first, lora_mapping))
        return self._adapted(hidden, layer.down, second, lora_mapping)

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

    def _adapted(
        self, x: Tensor, weight: Matrix, adapters: Iterable[LowRank], lora_mapping: Tensor | None
    ) -> Tensor:
        """Every token meets every slot, and keeps only its own. So one graph suits any batch."""
        product = self._linear(x, weight)
        if lora_mapping is not None:
            for a, b, _, _, columns in adapters:
                narrow = linear(x, a.flatten(0, 1)).view(len(x), *a.shape[:2])
                own = torch.where(lora_mapping[..., None], narrow, 0).flatten(1)
                product[:, columns.start : columns.stop].addmm_(own, b.flatten(0, 1))
        return product

    def _linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.scales is None:
            return linear(x, weight.values)
        if self._rounds_to_fp8 and weight.values.dtype is not torch.int8:
            return self.ops.fp8_linear(x, weight)
        return self.ops.int8_linear(x, weight)
