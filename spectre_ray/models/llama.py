"""The Llama decoder."""

import numpy as np
import torch

from spectre_ray.kernels.interface import (
    Array,
    Attention,
    Batch,
    Floats,
    Ints,
    Kernels,
    LayerCache,
    Mlp,
    Norm,
)
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.weights import Weights


class Llama:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, max_positions: int, int8: bool = False
    ) -> None:
        self.architecture = shape = checkpoint.architecture
        self._kernels = kernels
        weights, hidden = Weights(checkpoint), shape.hidden_size
        q_size, kv_size = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        rope = kernels.constant(_rope_table(shape, max_positions))

        def norm(name: str) -> Norm:
            return Norm(kernels.constant(weights.read(f"{name}.weight", hidden)), shape.norm_eps)

        def matrix(prefix: str, inputs: int, **outputs: int) -> Array:
            parts = [
                weights.read(f"{prefix}{n}.weight", size, inputs) for n, size in outputs.items()
            ]
            return kernels.matrix(torch.cat(parts) if len(parts) > 1 else parts[0], int8)

        def layer(prefix: str) -> tuple[Attention, Mlp]:
            attention = Attention(
                norm(f"{prefix}.input_layernorm"),
                matrix(
                    f"{prefix}.self_attn.", hidden, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
                ),
                matrix(f"{prefix}.self_attn.", q_size, o_proj=hidden),
                rope,
                shape.heads,
            )
            mlp = Mlp(
                norm(f"{prefix}.post_attention_layernorm"),
                matrix(f"{prefix}.mlp.", hidden, gate_proj=shape.mlp_size, up_proj=shape.mlp_size),
                matrix(f"{prefix}.mlp.", shape.mlp_size, down_proj=hidden),
            )
            return attention, mlp

        self._embedding = self._head = matrix("model.", hidden, embed_tokens=shape.vocab_size)
        if not shape.tied_embeddings:
            self._head = matrix("", hidden, lm_head=shape.vocab_size)
        self._layers = [layer(f"model.layers.{index}") for index in range(shape.layers)]
        self._norm = norm("model.norm")

    def new_cache(self, blocks: int) -> list[LayerCache]:
        shape = self.architecture
        return [
            self._kernels.layer_cache(blocks, shape.kv_heads, shape.head_dim) for _ in self._layers
        ]

    def forward(self, batch: Batch, cache: list[LayerCache], scored: Ints) -> Floats:
        """Runs one pass, and returns the logits after each token that `scored` indexes."""
        kernels = self._kernels
        x = kernels.embed(self._embedding, batch)
        for (attention, mlp), layer_cache in zip(self._layers, cache, strict=True):
            x += kernels.attention(x, attention, layer_cache, batch)
            x += kernels.mlp(x, mlp)
        return kernels.logits(x, scored, self._norm, self._head, self.architecture.vocab_size)


def _rope_table(shape: Architecture, positions: int) -> torch.Tensor:
    # The angles are rounded to fp32 because the model was trained with them so.
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
    frequencies = 1.0 / shape.rope_theta**exponents
    angles = torch.outer(torch.arange(positions).float(), frequencies).double().numpy()
    return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], axis=1))
