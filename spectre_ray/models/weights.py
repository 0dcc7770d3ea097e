"""Reads tensors, or one rank's part of them, from a checkpoint's safetensors files."""

from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.tensors import EMBEDDING, HEAD, Stored, check_tensor, scales_of, stored_name


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """`part` has a range for each axis of `shape`."""

    def has_own_head(self) -> bool:
        """A head unlike the embedding. transformers uses it, even if the config ties them."""


class StoredWeights:
    """In `dtype`, or else as they are stored. FP8 is widened, on `device`."""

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

    def has_own_head(self) -> bool:
        embedding, head = self._find(EMBEDDING), self._tensors.get(HEAD)
        if head is None or head == embedding:
            return False
        return head.dtype != embedding.dtype or not torch.equal(_read(head), _read(embedding))

    def _find(self, name: str) -> Stored:
        is_tied = bool(self._checkpoint.config.get("tie_word_embeddings"))
        return self._tensors[stored_name(name, self._tensors, is_tied)]

    def _scales(self, weight: Stored, part: tuple[range, ...]) -> Tensor:
        """For each value of the part."""
        blocks = self._checkpoint.fp8_block
        scales = _read(scales_of(weight, self._tensors, blocks)).to(self._device, torch.float32)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, block in enumerate(blocks):
            count, length = scales.shape[axis], weight.shape[axis]
            if count > 1:
                places = torch.arange(part[axis].start, part[axis].stop, device=self._device)
                scales = scales.index_select(axis, places if count == length else places // block)
        return scales


def _read(stored: Stored, part: tuple[range, ...] | None = None) -> Tensor:
    # The file is mapped anew for each tensor, so pages already packed leave our memory.
    try:
        with safe_open(stored.path, framework="pt") as file:
            tensor: Tensor = (
                file.get_slice(stored.name)[tuple(slice(axis.start, axis.stop) for axis in part)]
                if part
                else file.get_tensor(stored.name)
            )
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {stored.name} from {stored.path}: {error}") from error
    return tensor
