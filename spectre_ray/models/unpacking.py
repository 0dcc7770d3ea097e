"""Reads a rank's part of a matrix from the layouts of compressed-tensors, AWQ and GPTQ."""

import torch
from torch import Tensor

from spectre_ray.kernels.interface import Quantized
from spectre_ray.models.fields import ModelError
from spectre_ray.models.quantization import Layout
from spectre_ray.models.quantized_tensors import StoredMatrix
from spectre_ray.models.tensors import Shape, read_tensor

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of eight outputs


def unpack(matrix: StoredMatrix, shape: Shape, part: tuple[range, ...]) -> Quantized:
    outputs, inputs = (slice(axis.start, axis.stop) for axis in part)
    scales = read_tensor(matrix.scales)
    if matrix.layout in (Layout.PACKED, Layout.BYTES):
        scales = scales.expand(shape[0], 1) if scales.numel() == 1 else scales
    else:
        scales = scales.T
    zeros = _zeros(matrix).expand(-1, scales.shape[1])
    zeros = zeros.expand_as(scales) if len(zeros) == 1 else zeros
    used, groups = torch.unique(groups_of_inputs(matrix, shape)[inputs], return_inverse=True)
    steps = _steps(matrix, outputs)[:, inputs]
    return Quantized(steps, zeros[outputs, used], scales[outputs, used], groups, matrix.grid.bits)


def groups_of_inputs(matrix: StoredMatrix, shape: Shape) -> Tensor:
    in_order = torch.arange(shape[1]) // (matrix.grid.group_size or shape[1])
    if matrix.groups is None:
        return in_order
    groups = read_tensor(matrix.groups).long()
    if (groups == -1).all():  # compressed-tensors' mark of an order that was never set
        return in_order
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise ModelError(
            f"{matrix.groups.name} names groups outside 0 to {int(in_order[-1])}; fetch it again"
        )
    return groups


def _steps(matrix: StoredMatrix, outputs: slice) -> Tensor:
    stored, bits = read_tensor(matrix.steps), matrix.grid.bits
    match matrix.layout:
        case Layout.BYTES:
            return _unsigned(stored[outputs], bits, matrix.steps.name)
        case Layout.PACKED:
            return _fields(stored[outputs], bits)
        case Layout.AWQ:
            return _awq_fields(stored).T[outputs].contiguous()
    return _fields(stored.T[outputs], bits)


def _zeros(matrix: StoredMatrix) -> Tensor:
    """[outputs, groups], or one for all. Packing may add outputs at the end."""
    bits = matrix.grid.bits
    if matrix.zeros is None:
        return torch.tensor([[1 << bits - 1]], dtype=torch.uint8)
    stored = read_tensor(matrix.zeros)
    match matrix.layout:
        case Layout.AWQ:
            return _awq_fields(stored).T
        case Layout.GPTQ:  # which stores one less
            return (_fields(stored, bits).T + 1) & (1 << bits) - 1
        case Layout.GPTQ_V2:
            return _fields(stored, bits).T
    if stored.dtype == torch.int8:
        return _unsigned(stored if stored.ndim == 2 else stored.view(1, 1), bits, matrix.zeros.name)
    return _fields(stored.T, bits).T


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's words as bytes or nibbles, the lowest first."""
    octets = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def _awq_fields(words: Tensor) -> Tensor:
    return _fields(words, 4).view(*words.shape, 8)[..., _AWQ_PLACES].flatten(1)


def _unsigned(signed: Tensor, bits: int, name: str) -> Tensor:
    steps = signed.view(torch.uint8) + (1 << bits - 1)
    if steps.numel() and int(steps.max()) >> bits:
        raise ModelError(f"{name} has values beyond the {bits} bits that config.json gives it")
    return steps
