"""Reads tensors, or one rank's part of them, from a checkpoint's safetensors files."""

from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spectre_ray.kernels.interface import FP8_GROUP, Fp8
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.tensors import EMBEDDING, HEAD, Stored, check_tensor, scales_of, stored_name

_FP8_ALIGNMENT = 16  # of both sides of a matrix, for torch's FP8 product


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """`part` has a range for each axis of `shape`."""

    def fp8_groups(self, name: str, part: tuple[range, ...]) -> int:
        """The scales in each row of a part that can stay FP8, or else 0."""

    def read_fp8(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Fp8: ...

    def has_own_head(self) -> bool:
        """A head unlike the embedding. transformers uses it, even if the config ties them."""


class StoredWeights:
    """In `dtype`, or else as they are stored. `read` widens FP8, on `device`."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str | None = None, device: torch.device | None = None
    ) -> None:
        self._checkpoint, self._tensors, self._device = checkpoint, checkpoint.tensors, device
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        stored = self._find(name)
        check_tensor(stored, shape)
        tensor = _read(stored, part)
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
        return Fp8(_read(stored, part), scales.expand(len(outputs), groups))

    def has_own_head(self) -> bool:
        embedding, head = self._find(EMBEDDING), self._tensors.get(HEAD)
        if head is None or head == embedding:
            return False
        return head.dtype != embedding.dtype or not torch.equal(_read(head), _read(embedding))

    def _find(self, name: str) -> Stored:
        outline = self._checkpoint.outline
        is_tied = isinstance(outline, Architecture) and outline.tied_embeddings
        return self._tensors[stored_name(name, self._tensors, is_tied)]

    def _scales(self, weight: Stored, part: tuple[range, ...]) -> Tensor:
        """For each value of the part."""
        blocks = self._checkpoint.fp8_block
        scales = _read(scales_of(weight, self._tensors, blocks)).to(self._device, torch.float32)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, block in enumerate(blocks):
            count, length = scales.shape[axis], weight.shape[axis]
            if count > 1:
                own = part[axis]
                places = torch.arange(own.start, own.stop, own.step, device=self._device)
                scales = scales.index_select(axis, places if count == length else places // block)
        return scales


def _read(stored: Stored, part: tuple[range, ...] | None = None) -> Tensor:
    # The file is mapped anew for each tensor, so pages already packed leave our memory.
    try:
        with safe_open(stored.path, framework="pt") as file:
            tensor: Tensor = (
                file.get_slice(stored.key)[tuple(slice(axis.start, axis.stop) for axis in part)]
                if part
                else file.get_tensor(stored.key)
            )
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {stored.key} from {stored.path}: {error}") from error
    return tensor
