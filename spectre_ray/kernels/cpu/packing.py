"""Lays weights out in the panels that `tile` reads."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from spectre_ray.kernels.isa import HOST
from spectre_ray.kernels.rounding import to_int8

Panels: TypeAlias = NDArray[Any]
"""[panels, inputs, words], in a format that `tile` lists; or else `Grouped` or `Tiled`."""

Allocator: TypeAlias = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]

SCALE_ROWS = 4
"""What an int8 panel has beyond its inputs: room for the bytes of its fp32 scales."""

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 1 << 30
_PACK_BYTES = 4 << 20  # at a time, so that packing needs next to no memory of its own


def lazy_zeros(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Page-aligned zeros that take memory only once written."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(shape)


class Arena:
    """Holds weights end to end on huge pages, which most are too small to get by themselves."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them
                slab.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(slab, np.uint8)
            self._free = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)


def in_parts(
    weight: torch.Tensor, panels: Panels, columns: int = HOST.panel
) -> Iterator[tuple[torch.Tensor, Panels]]:
    """Yields a weight's rows, padded with zeros to whole panels, and the panels that they fill."""
    stride = max(1, _PACK_BYTES // (4 * columns * weight.shape[1]))
    for first in range(0, len(panels), stride):
        rows = weight[first * columns : (first + stride) * columns]
        if short := -len(rows) % columns:
            rows = torch.nn.functional.pad(rows, (0, 0, 0, short))
        yield rows.contiguous(), panels[first : first + stride]


def pack(weight: torch.Tensor, allocate: Allocator) -> Panels:
    """Packs an [outputs, inputs] weight exactly. Outputs are padded with zeros to whole panels."""
    if weight.dtype == torch.float16 and not HOST.converts_fp16:
        weight = weight.float()
    outputs, inputs = weight.shape
    stored = np.uint16 if weight.itemsize == 2 else weight.numpy().dtype
    panels = allocate((-(-outputs // HOST.panel), inputs, HOST.panel), stored)
    paired = weight.dtype == torch.bfloat16
    order = np.arange(HOST.panel).reshape(2, -1).T.ravel() if paired else np.arange(HOST.panel)
    for rows, part in in_parts(weight, panels):
        values = (rows.view(torch.uint16) if rows.itemsize == 2 else rows).numpy()
        part[:] = values.reshape(-1, HOST.panel, inputs)[:, order].transpose(0, 2, 1)
    return panels.view(np.uint32) if paired else panels


def pack_int8(weight: torch.Tensor, allocate: Allocator) -> Panels:
    outputs, inputs = weight.shape
    panels = allocate((-(-outputs // HOST.panel), inputs + SCALE_ROWS, HOST.panel), np.int8)
    for rows, part in in_parts(weight, panels):
        steps, scales = to_int8(rows)
        part[:, :inputs] = steps.numpy().reshape(-1, HOST.panel, inputs).transpose(0, 2, 1)
        part[:, inputs:] = scales.numpy().view(np.int8).reshape(-1, SCALE_ROWS, HOST.panel)
    return panels


def unpack_rows(panels: Panels, rows: NDArray[np.int32]) -> NDArray[np.float32]:
    """Reads rows of a packed weight as fp32, so that a tied embedding is stored only once."""
    panel, column = np.divmod(rows, HOST.panel)
    if panels.dtype == np.uint32:
        half, lane = np.divmod(column, HOST.lanes)
        bits = panels.view(np.uint16)[panel, :, 2 * lane + half].astype(np.uint32) << 16
        return np.ascontiguousarray(bits.view(np.float32))
    if panels.dtype == np.int8:
        scales = panels[panel, -SCALE_ROWS:].reshape(len(rows), -1).view(np.float32)
        steps = panels[panel, :-SCALE_ROWS, column]
        return np.ascontiguousarray(steps * scales[np.arange(len(rows)), column, None], np.float32)
    stored = panels.view(np.float16) if panels.dtype == np.uint16 else panels
    return np.ascontiguousarray(stored[panel, :, column], np.float32)
