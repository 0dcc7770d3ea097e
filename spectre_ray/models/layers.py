"""Loads one rank's share of each part of a decoder, by the names that checkpoints give them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from spectre_ray.kernels.interface import (
    EXACT,
    Array,
    Attention,
    Experts,
    Fp8,
    Heads,
    Kernels,
    Mlp,
    Norm,
    Quantization,
    Quantized,
    Weight,
)
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.matrices import MatrixPart, Stack, bias_name, layer_matrices
from spectre_ray.models.ranks import Ranks
from spectre_ray.models.weights import Weights


class Layers:
    """A rank has some of the heads and a slice of every MLP, so its output is a partial sum."""

    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        kernels: Kernels,
        ranks: Ranks,
        quantization: Quantization,
    ) -> None:
        self._shape, self._weights, self._kernels = shape, weights, kernels
        self._ranks, self._quantization = ranks, quantization

    def table(self, name: str, tokens: range, height: int) -> Array:
        """The rows of `tokens`, and zeros below them."""
        weights, hidden = self._weights, self._shape.hidden_size
        part = MatrixPart(
            f"{name}.weight", (self._shape.vocab_size, hidden), (tokens, range(hidden))
        )

        def padded(rows: Tensor) -> Tensor:
            return pad(rows, (0, 0, 0, height - len(rows))) if height > len(rows) else rows

        table: Weight
        if weights.stay_quantized([[part]]):
            steps, zeros, scales, groups, bits = weights.read_quantized(part)
            table = Quantized(padded(steps), padded(zeros), padded(scales), groups, bits)
        else:
            table = padded(weights.read(*part))
        return self._kernels.matrix(table, self._quantization.of_tables)

    def norm(self, name: str) -> Norm:
        weight = self._vector(name, self._shape.hidden_size)
        return Norm(self._kernels.constant(weight), self._shape.norm_eps)

    def attention(self, index: int, rope: Array) -> Attention:
        shape, kernels, layer = self._shape, self._kernels, f"model.layers.{index}"
        matrices = layer_matrices(shape, index)
        bias = norm = None
        if shape.qkv_bias:
            [parts] = matrices.qkv.parts(self._ranks)
            biases = [self._weights.read(bias_name(p.name), p.shape[:1], p.own[:1]) for p in parts]
            bias = kernels.constant(torch.cat(biases))
        if shape.head_norm:
            norms = [self._vector(f"{layer}.self_attn.{x}_norm", shape.head_dim) for x in "qk"]
            norm = Norm(kernels.constant(torch.stack(norms)), shape.norm_eps)
        rotation = None if index in shape.nope_layers else rope
        return Attention(
            self.norm(f"{layer}.input_layernorm"),
            self._matrix(matrices.qkv),
            Heads(shape.heads // self._ranks.count, bias, norm, rotation, shape.windows[index]),
            self._matrix(matrices.output),
        )

    def feed_forward(self, index: int) -> Mlp | Experts:
        matrices, mixture = layer_matrices(self._shape, index), self._shape.mixture
        norm = self.norm(f"model.layers.{index}.post_attention_layernorm")
        if not (mixture and matrices.router):
            return Mlp(norm, self._matrix(matrices.gate_up), self._matrix(matrices.down))
        gate_up, down = (
            self._kernels.matrices(self._stacked(stack), mixture.experts, self._quantization)
            for stack in (matrices.gate_up, matrices.down)
        )
        # Never 8 bits: it is small, and an error in it would choose other experts.
        router = self._kernels.matrix(self._weights.read(*matrices.router))
        return Experts(norm, router, gate_up, down, mixture.top_k, mixture.rescales)

    def _vector(self, name: str, size: int) -> Tensor:
        return self._weights.read(f"{name}.weight", (size,), (range(size),))

    def _matrix(self, stack: Stack) -> Array:
        return self._kernels.matrix(next(self._stacked(stack)), self._quantization)

    def _stacked(self, stack: Stack) -> Iterator[Weight]:
        """Each module's parts, one above another. They stay quantised only if all can, alike."""
        weights, matrices, groups = self._weights, stack.parts(self._ranks), {0}
        if self._kernels.has_fp8 and self._quantization is EXACT:
            groups = {weights.fp8_groups(p.name, p.own) for parts in matrices for p in parts}
        stay_quantized, dtype = weights.stay_quantized(matrices), weights.common_dtype(matrices)
        for parts in matrices:
            if stay_quantized:
                steps, zeros, scales, order, bits = zip(
                    *map(weights.read_quantized, parts), strict=True
                )
                yield Quantized(_stack(steps), _stack(zeros), _stack(scales), order[0], bits[0])
            elif len(groups) == 1 and 0 not in groups:
                yield Fp8(*map(_stack, zip(*(weights.read_fp8(*p) for p in parts), strict=True)))
            else:
                yield _stack([weights.read(*part).to(dtype) for part in parts])


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
