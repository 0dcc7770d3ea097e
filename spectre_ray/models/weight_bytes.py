"""Counts the bytes that a checkpoint's weights take once they are loaded."""

import math
import re
from collections import defaultdict
from functools import cache
from itertools import pairwise

from spectre_ray.kernels.interface import Quantization
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.quantized_tensors import Kind
from spectre_ray.models.tensors import EMBEDDING, HEAD, needed_tensors

# Matrices whose names differ only in this are stacked, and stay packed only if they are alike.
_STACKED = re.compile(r"\b([qkv]|gate|up)(?=_proj)|(?<=experts\.)\d+")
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
    matrices = {name: shape for name, shape in needed_tensors(outline).items() if len(shape) == 2}
    kinds = {name: checkpoint.kind_of(name, shape) for name, shape in matrices.items()}
    stacks = defaultdict[str, set[Kind | None]](set)
    for name, kind in kinds.items():
        stacks[_STACKED.sub("", name)].add(kind)

    total = 0.0
    for name, shape in matrices.items():
        own = rounding.of_tables if name in (EMBEDDING, HEAD) else rounding
        kind, stack = kinds[name], stacks[_STACKED.sub("", name)]
        if name.endswith("mlp.gate.weight"):  # a router, which is never packed or rounded
            total += math.prod(shape) * (itemsize or (4 if kind else stored))
        elif kind and len(stack) == 1 and own.keeps(kind.bits):
            cuts = ranks if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            total += shape[0] * _row_bytes(kind, shape[1], cuts, scheme.has_activation_order)
        else:
            total += math.prod(shape) * own.itemsize(itemsize or (4 if any(stack) else stored))
    return int(total)


@cache
def _row_bytes(kind: Kind, inputs: int, cuts: int, is_ordered: bool) -> float:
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
