"""Reads tensors, or one rank's part of them, from a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError

_ONLY_FILE = "model.safetensors"
_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever their names suggest


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """`part` has a range for each axis of `shape`."""


class StoredWeights:
    """In `dtype`, or else as they are stored. FP8 is widened, on `device`."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str | None = None, device: torch.device | None = None
    ) -> None:
        index = checkpoint.read_json("model.safetensors.index.json", required=False)
        self._shards: dict[str, str] = index.get("weight_map", {})
        self._checkpoint, self._device = checkpoint, device
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None

    def check_files(self) -> None:
        """Reads only their headers, so that a cut in the last does not cost loading the rest."""
        for name in sorted(set(self._shards.values())) or [_ONLY_FILE]:
            path = self._checkpoint.folder / name
            try:
                with safe_open(path, framework="pt"):
                    pass
            except (OSError, SafetensorError) as error:
                raise ModelError(
                    f"cannot read {path} ({error}); if it is missing or cut short, fetch it again"
                ) from error

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        with self._open(name) as file:
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != shape:
                raise ModelError(f"{name} has shape {found}; config.json implies {shape}")
            tensor: Tensor = stored[tuple(slice(axis.start, axis.stop) for axis in part)]
        if tensor.dtype in _FP8 and len(shape) == 2:
            tensor = tensor.to(self._device).float() * self._scales(name, shape, part)
            return tensor.to(self._dtype or getattr(torch, self._checkpoint.dtype))
        if tensor.dtype not in _PLAIN:
            raise ModelError(
                f"{name} is {tensor.dtype}; use bfloat16, float16, float32 or FP8 weights"
            )
        return tensor.to(self._dtype)

    def _scales(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        """For each value of the part. A file has one for the tensor, each row or each block."""
        with self._open(name) as file:
            names = self._shards or file.keys()
        key = next((name + end for end in _SCALE_SUFFIXES if name + end in names), f"{name}_scale")
        with self._open(key) as file:
            scales: Tensor = file.get_tensor(key).to(self._device, torch.float32)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, block in enumerate(self._checkpoint.fp8_block):
            count, length = scales.shape[axis], shape[axis]
            if count not in (1, length, -(-length // block)):
                raise ModelError(
                    f"{key} has {count} scales for {length} values in blocks of {block}"
                )
            if count > 1:
                places = torch.arange(part[axis].start, part[axis].stop, device=self._device)
                scales = scales.index_select(axis, places if count == length else places // block)
        return scales

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        # The file is mapped anew for each tensor, so pages already packed leave our memory.
        path = self._checkpoint.folder / self._shards.get(name, _ONLY_FILE)
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {name} from {path}: {error}") from error
