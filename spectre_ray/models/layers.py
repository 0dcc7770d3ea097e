"""Loads one rank's share of each part of a decoder, by the names that checkpoints give them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from spectre_ray.kernels.interface import Array, Attention, Experts, Heads, Kernels, Mlp, Norm
from spectre_ray.models.architecture import Architecture, Mixture
from spectre_ray.models.ranks import Ranks
from spectre_ray.models.weights import Weights


class Layers:
    """A rank has some of the heads and a slice of every MLP, so its output is a partial sum."""

    def __init__(
        self, shape: Architecture, weights: Weights, kernels: Kernels, ranks: Ranks, int8: bool
    ) -> None:
        self._shape, self._weights, self._kernels = shape, weights, kernels
        self._ranks, self._int8 = ranks, int8

    def table(self, name: str, tokens: range, height: int) -> Array:
        """The rows of `tokens`, and zeros below them."""
        rows = self._rows(name, self._shape.vocab_size, tokens)
        return self._matrix(
            pad(rows, (0, 0, 0, height - len(rows))) if height > len(rows) else rows
        )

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
        return Attention(
            self.norm(f"{layer}.input_layernorm"),
            self._matrix(torch.cat([self._rows(name, *part) for name, part in parts.items()])),
            Heads(shape.heads // self._ranks.count, bias, norm, rope, shape.windows[index]),
            self._matrix(self._columns(f"{prefix}.o_proj", *queries)),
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
                (read(name, mixture.mlp_size) for name in names), count, self._int8
            )
            for read in (self._gate_up, self._down)
        )
        # Never int8: it is small, and an error in it would choose other experts.
        router = self._kernels.matrix(self._rows(f"{prefix}.gate", count, range(count)))
        return Experts(norm, router, gate_up, down, mixture.top_k, mixture.rescales)

    def _gate_up(self, prefix: str, width: int) -> Tensor:
        own = self._ranks.share(width)
        return torch.cat([self._rows(f"{prefix}.{n}_proj", width, own) for n in ("gate", "up")])

    def _down(self, prefix: str, width: int) -> Tensor:
        return self._columns(f"{prefix}.down_proj", width, self._ranks.share(width))

    def _channels(self, heads: int) -> tuple[int, range]:
        """How many these heads have, and which are this rank's."""
        own, size = self._ranks.share(heads), self._shape.head_dim
        return heads * size, range(own.start * size, own.stop * size)

    def _rows(self, name: str, total: int, own: range) -> Tensor:
        hidden = self._shape.hidden_size
        return self._weights.read(f"{name}.weight", (total, hidden), (own, range(hidden)))

    def _columns(self, name: str, total: int, own: range) -> Tensor:
        hidden = self._shape.hidden_size
        return self._weights.read(f"{name}.weight", (hidden, total), (range(hidden), own))

    def _vector(self, name: str, total: int, own: range | None = None) -> Tensor:
        return self._weights.read(name, (total,), (own or range(total),))

    def _matrix(self, weight: Tensor) -> Array:
        return self._kernels.matrix(weight, self._int8)
