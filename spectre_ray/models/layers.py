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
from spectre_ray.models.architecture import Architecture, Mixture
from spectre_ray.models.ranks import Ranks
from spectre_ray.models.weights import Part, Weights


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
        weights, part = self._weights, self._rows(name, self._shape.vocab_size, tokens)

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
        weight = self._vector(f"{name}.weight", self._shape.hidden_size)
        return Norm(self._kernels.constant(weight), self._shape.norm_eps)

    def attention(self, index: int, rope: Array) -> Attention:
        shape, kernels, layer = self._shape, self._kernels, f"model.layers.{index}"
        prefix = f"{layer}.self_attn"
        queries, keys = self._channels(shape.heads), self._channels(shape.kv_heads)
        parts = {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys}
        bias = norm = None
        if shape.qkv_bias:
            biases = [self._vector(f"{name}.bias", *part) for name, part in parts.items()]
            bias = kernels.constant(torch.cat(biases))
        if shape.head_norm:
            norms = [self._vector(f"{prefix}.{name}_norm.weight", shape.head_dim) for name in "qk"]
            norm = Norm(kernels.constant(torch.stack(norms)), shape.norm_eps)
        rotation = None if index in shape.nope_layers else rope
        return Attention(
            self.norm(f"{layer}.input_layernorm"),
            self._matrix([self._rows(name, *part) for name, part in parts.items()]),
            Heads(shape.heads // self._ranks.count, bias, norm, rotation, shape.windows[index]),
            self._matrix([self._columns(f"{prefix}.o_proj", *queries)]),
        )

    def feed_forward(self, index: int) -> Mlp | Experts:
        prefix, mixture = f"model.layers.{index}.mlp", self._shape.mixture
        norm = self.norm(f"model.layers.{index}.post_attention_layernorm")
        if mixture and index in mixture.layers:
            return self._experts(prefix, norm, mixture)
        width = self._shape.mlp_size
        return Mlp(
            norm,
            self._matrix(self._gate_up(prefix, width)),
            self._matrix(self._down(prefix, width)),
        )

    def _experts(self, prefix: str, norm: Norm, mixture: Mixture) -> Experts:
        count = mixture.experts
        names = [f"{prefix}.experts.{index}" for index in range(count)]
        gate_up, down = (
            self._kernels.matrices(
                self._stacked([parts(name, mixture.mlp_size) for name in names]),
                count,
                self._quantization,
            )
            for parts in (self._gate_up, self._down)
        )
        # Never 8 bits: it is small, and an error in it would choose other experts.
        weight = self._weights.read(*self._rows(f"{prefix}.gate", count, range(count)))
        router = self._kernels.matrix(weight)
        return Experts(norm, router, gate_up, down, mixture.top_k, mixture.rescales)

    def _gate_up(self, prefix: str, width: int) -> list[Part]:
        own = self._ranks.share(width)
        return [self._rows(f"{prefix}.{name}_proj", width, own) for name in ("gate", "up")]

    def _down(self, prefix: str, width: int) -> list[Part]:
        return [self._columns(f"{prefix}.down_proj", width, self._ranks.share(width))]

    def _channels(self, heads: int) -> tuple[int, range]:
        """How many these heads have, and which are this rank's."""
        own, size = self._ranks.share(heads), self._shape.head_dim
        return heads * size, range(own.start * size, own.stop * size)

    def _rows(self, name: str, total: int, own: range) -> Part:
        hidden = self._shape.hidden_size
        return Part(f"{name}.weight", (total, hidden), (own, range(hidden)))

    def _columns(self, name: str, total: int, own: range) -> Part:
        hidden = self._shape.hidden_size
        return Part(f"{name}.weight", (hidden, total), (range(hidden), own))

    def _vector(self, name: str, total: int, own: range | None = None) -> Tensor:
        return self._weights.read(name, (total,), (own or range(total),))

    def _matrix(self, parts: Sequence[Part]) -> Array:
        return self._kernels.matrix(next(self._stacked([parts])), self._quantization)

    def _stacked(self, matrices: Sequence[Sequence[Part]]) -> Iterator[Weight]:
        """Each one's parts, one above another. They stay quantised only if all can, alike."""
        weights, groups = self._weights, {0}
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
