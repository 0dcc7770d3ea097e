"""Reads tensors, or one rank's part of them, from a checkpoint's safetensors files."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from spectre_ray.kernels.interface import FP8_GROUP, Fp8, Quantized
from spectre_ray.kernels.rounding import dequantize
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.matrices import MatrixPart
from spectre_ray.models.quantized_tensors import StoredMatrix, common_kind
from spectre_ray.models.tensors import (
    EMBEDDING,
    HEAD,
    Stored,
    check_tensor,
    read_tensor,
    scales_of,
    stored_name,
)
from spectre_ray.models.unpacking import groups_of_inputs, unpack

_FP8_ALIGNMENT = 16  # of both sides of a matrix, for torch's FP8 product


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """`part` has a range for each axis of `shape`."""

    def fp8_groups(self, name: str, part: tuple[range, ...]) -> int:
        """The scales in each row of a part that can stay FP8, or else 0."""

    def read_fp8(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Fp8: ...

    def stay_quantized(self, matrices: Sequence[Sequence[MatrixPart]]) -> bool:
        """Whether all are quantised alike, and each one's parts group their inputs alike."""

    def read_quantized(self, part: MatrixPart) -> Quantized: ...

    def common_dtype(self, matrices: Sequence[Sequence[MatrixPart]]) -> torch.dtype | None:
        """In which to stack them, where `read` would give some in one dtype and some in another."""

    def has_own_head(self) -> bool:
        """A head unlike the embedding. transformers uses it, even if the config ties them."""


class StoredWeights:
    """In `dtype`, or else as they are stored. `read` widens quantised ones, on `device`."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str | None = None, device: torch.device | None = None
    ) -> None:
        self._checkpoint, self._tensors, self._device = checkpoint, checkpoint.tensors, device
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        if matrix := self._checkpoint.quantized(name, shape):
            return dequantize(
                unpack(matrix, shape, part), self._dtype or torch.float32, self._device
            )
        stored = self._find(name)
        check_tensor(stored, shape)
        tensor = read_tensor(stored, part)
        if stored.is_fp8:
            tensor = tensor.to(self._device).float() * self._scales(stored, part)
            return tensor.to(self._dtype or getattr(torch, self._checkpoint.dtype))
        return tensor.to(self._dtype)

    def fp8_groups(self, name: str, part: tuple[range, ...]) -> int:
        stored, (_, inputs) = self._find(name), part
        if stored.dtype != "F8_E4M3" or any(len(axis) % _FP8_ALIGNMENT for axis in part):
            return 0
        block = self._checkpoint.fp8_block
        if (*scales_of(stored, self._tensors, block).shape, 1, 1)[1] == 1:
            return 1
        is_whole = (
            block[1] == FP8_GROUP and inputs.start % FP8_GROUP == inputs.stop % FP8_GROUP == 0
        )
        return len(inputs) // FP8_GROUP * is_whole

    def read_fp8(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Fp8:
        check_tensor(stored := self._find(name), shape)
        (outputs, inputs), groups = part, self.fp8_groups(name, part)
        scales = self._scales(stored, (outputs, inputs[:: len(inputs) // groups]))
        return Fp8(read_tensor(stored, part), scales.expand(len(outputs), groups))

    def stay_quantized(self, matrices: Sequence[Sequence[MatrixPart]]) -> bool:
        if not common_kind(
            {matrix.kind if matrix else None for matrix in self._quantized(matrices)}
        ):
            return False
        orders = ([groups_of_inputs(self._matrix(p), p.shape) for p in parts] for parts in matrices)
        return all(torch.equal(first, other) for first, *others in orders for other in others)

    def read_quantized(self, part: MatrixPart) -> Quantized:
        return unpack(self._matrix(part), part.shape, part.own)

    def common_dtype(self, matrices: Sequence[Sequence[MatrixPart]]) -> torch.dtype | None:
        return self._dtype or (torch.float32 if any(self._quantized(matrices)) else None)

    def has_own_head(self) -> bool:
        shape = self._checkpoint.outline.vocab_size, self._checkpoint.outline.hidden_size
        if self._checkpoint.quantized(HEAD, shape):
            return True
        if self._checkpoint.quantized(EMBEDDING, shape):
            return HEAD in self._tensors
        embedding, head = self._find(EMBEDDING), self._tensors.get(HEAD)
        if head is None or head == embedding:
            return False
        return head.dtype != embedding.dtype or not torch.equal(
            read_tensor(head), read_tensor(embedding)
        )

    def _quantized(self, matrices: Sequence[Sequence[MatrixPart]]) -> Iterator[StoredMatrix | None]:
        return (self._checkpoint.quantized(p.name, p.shape) for parts in matrices for p in parts)

    def _matrix(self, part: MatrixPart) -> StoredMatrix:
        matrix = self._checkpoint.quantized(part.name, part.shape)
        assert matrix
        return matrix

    def _find(self, name: str) -> Stored:
        outline = self._checkpoint.outline
        is_tied = isinstance(outline, Architecture) and outline.tied_embeddings
        return self._tensors[stored_name(name, self._tensors, is_tied)]

    def _scales(self, weight: Stored, part: tuple[range, ...]) -> Tensor:
        """For each value of the part."""
        blocks = self._checkpoint.fp8_block
        scales = read_tensor(scales_of(weight, self._tensors, blocks)).to(
            self._device, torch.float32
        )
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, block in enumerate(blocks):
            count, length = scales.shape[axis], weight.shape[axis]
            if count > 1:
                own = part[axis]
                places = torch.arange(own.start, own.stop, own.step, device=self._device)
                scales = scales.index_select(axis, places if count == length else places // block)
        return scales
