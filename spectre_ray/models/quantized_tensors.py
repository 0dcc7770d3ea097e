"""The tensors that make up each matrix of a 4-bit or 8-bit checkpoint. Reads only their headers.

The tensors themselves tell which matrices are quantised, so no list of ignored modules is read.
"""

from collections.abc import Mapping
from typing import NamedTuple

from spectre_ray.models.fields import ModelError
from spectre_ray.models.quantization import Grid, IntegerScheme, Layout
from spectre_ray.models.tensors import DTYPES, Shape, Stored

_SUFFIXES = {  # of the steps, the scales, the zero points and each input's group
    Layout.PACKED: ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    Layout.BYTES: ("weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
    Layout.AWQ: ("qweight", "scales", "qzeros", "g_idx"),
    Layout.GPTQ: ("qweight", "scales", "qzeros", "g_idx"),
    Layout.GPTQ_V2: ("qweight", "scales", "qzeros", "g_idx"),
}


class MatrixKind(NamedTuple):
    """Quantised matrices of one kind can be stacked."""

    bits: int
    group_size: int
    scale_dtype: str


class StoredMatrix(NamedTuple):
    layout: Layout
    grid: Grid
    steps: Stored
    scales: Stored
    zeros: Stored | None
    groups: Stored | None

    @property
    def kind(self) -> MatrixKind:
        return MatrixKind(self.grid.bits, self.grid.group_size, self.scales.dtype)


def common_kind(kinds: set[MatrixKind | None]) -> MatrixKind | None:
    """Of a stack's matrices, where none stands for floats. Without one, they are all widened."""
    return next(iter(kinds)) if len(kinds) == 1 else None


def steps_name(name: str, layout: Layout) -> str:
    return name.removesuffix("weight") + _SUFFIXES[layout][0]


def quantized_matrix(
    name: str, shape: Shape, tensors: Mapping[str, Stored], scheme: IntegerScheme | None
) -> StoredMatrix | None:
    """What stands in place of the tensor `name`, if anything. Refuses parts that do not fit."""
    if scheme is None or len(shape) != 2:
        return None
    for layout in scheme.layouts:
        names = [name.removesuffix("weight") + suffix for suffix in _SUFFIXES[layout]]
        steps, scales, zeros, groups = map(tensors.get, names)
        if steps and steps.dtype not in DTYPES:
            break
    else:
        return None
    if scales is None:
        raise ModelError(f"its weights lack {names[1]}, which {steps.name} needs; fetch them again")
    candidates = [StoredMatrix(layout, each, steps, scales, zeros, groups) for each in scheme.grids]
    faults = [_fault(each, shape, names[2]) for each in candidates]
    if all(faults):
        raise ModelError(f"{faults[0]}; use the config.json that was saved with these weights")
    return candidates[faults.index(None)]


def _fault(matrix: StoredMatrix, shape: Shape, zeros_name: str) -> str | None:
    (outputs, inputs), (bits, group_size, is_symmetric) = shape, matrix.grid
    groups = -(-inputs // group_size) if group_size else 1

    def words(count: int) -> int:
        return -(-count * bits // 32)

    if matrix.layout in (Layout.PACKED, Layout.BYTES):
        steps = (
            ("I8", shape) if matrix.layout is Layout.BYTES else ("I32", (outputs, words(inputs)))
        )
        scales: list[Shape] = [(outputs, groups), *[(), (1,), (1, 1)] * (not group_size)]
        zeros = [("I32", (words(outputs), groups)), *(("I8", each) for each in scales)]
    else:
        is_awq = matrix.layout is Layout.AWQ
        steps = "I32", (inputs, words(outputs)) if is_awq else (words(inputs), outputs)
        scales, zeros = [(groups, outputs)], [("I32", (groups, words(outputs)))]
    for stored, fitting in (
        (matrix.steps, [steps]),
        (matrix.scales, [(dtype, each) for each in scales for dtype in DTYPES]),
        (matrix.zeros, zeros),
        (matrix.groups, [("I32", (inputs,)), ("I64", (inputs,))]),
    ):
        if stored and (stored.dtype, stored.shape) not in fitting:
            return (
                f"{stored.name} is {stored.dtype} of shape {stored.shape}, "
                f"but config.json implies {fitting[0][0]} of {fitting[0][1]}"
            )
    return None if matrix.zeros or is_symmetric else f"its weights lack {zeros_name}"
