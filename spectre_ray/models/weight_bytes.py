"""Counts the bytes that a checkpoint's weights take once they are loaded."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import pairwise

from spectre_ray.kernels.interface import Quantization
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.matrices import layer_matrices
from spectre_ray.models.quantized_tensors import MatrixKind, common_kind
from spectre_ray.models.tensors import Shape, tables

_GROUP = 32  # a CPU pads the inputs that share a scale to a multiple


def widened_bytes(outline: Outline, itemsize: int, rounding: Quantization) -> int:
    """Of an unquantised checkpoint, or of any that is widened as it loads."""
    usual, of_tables = (each.itemsize(itemsize) for each in (rounding, rounding.of_tables))
    return int(outline.parameters * usual + table_values(outline) * (of_tables - usual))


def table_values(outline: Outline) -> int:
    """Of the embedding and the output layer. Through transformers they are never shared."""
    is_tied = isinstance(outline, Architecture) and outline.tied_embeddings
    return (2 - is_tied) * outline.vocab_size * outline.hidden_size


def cpu_bytes(
    checkpoint: Checkpoint, itemsize: int | None, rounding: Quantization, ranks: int
) -> int:
    """Over all ranks. `itemsize` is that of a dtype that was asked for."""
    outline, stored = checkpoint.outline, 4 if checkpoint.dtype == "float32" else 2
    if not ((scheme := checkpoint.integer_scheme) and isinstance(outline, Architecture)):
        return widened_bytes(outline, itemsize or stored, rounding)

    def stack_bytes(matrices: Mapping[str, Shape], own: Quantization, cuts: int = 1) -> float:
        kinds = {checkpoint.kind_of(name, shape) for name, shape in matrices.items()}
        if (kind := common_kind(kinds)) and own.keeps(kind.bits):
            return sum(
                outputs * _row_bytes(kind, inputs, cuts, scheme.has_activation_order)
                for outputs, inputs in matrices.values()
            )
        values = sum(map(math.prod, matrices.values()))
        return values * own.itemsize(itemsize or (4 if any(kinds) else stored))

    total = sum(stack_bytes({k: v}, rounding.of_tables) for k, v in tables(outline).items())
    for index in range(outline.layers):
        layer = layer_matrices(outline, index)
        for stack in layer.stacks:
            total += stack_bytes(stack.matrices, rounding, ranks if stack.splits_inputs else 1)
        if router := layer.router:  # which is never packed or rounded
            is_widened = checkpoint.kind_of(router.name, router.shape)
            total += math.prod(router.shape) * (itemsize or (4 if is_widened else stored))
    return int(total)


@cache
def _row_bytes(kind: MatrixKind, inputs: int, cuts: int, is_ordered: bool) -> float:
    """In activation order each rank has some inputs of every group, padded by half a `_GROUP`."""
    size = kind.group_size or inputs
    if is_ordered and cuts > 1:
        groups = cuts * -(-inputs // size)
        places = inputs + groups * _GROUP // 2
    else:
        edges = sorted({*range(0, inputs, size), *(inputs * n // cuts for n in range(cuts + 1))})
        groups = len(edges) - 1
        places = sum(end - start + (start - end) % _GROUP for start, end in pairwise(edges))
    return places * kind.bits / 8 + groups * (1 + (4 if kind.scale_dtype == "F32" else 2))
