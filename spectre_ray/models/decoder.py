"""The one decoder of every native family."""

import math
from itertools import starmap
from typing import Protocol

import torch

from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.interface import EXACT, Array, Kernels, LayerCache, Mlp, Quantization
from spectre_ray.models.adapter_bank import AdapterBank
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.layers import Layers
from spectre_ray.models.ranks import ALONE, Ranks
from spectre_ray.models.weights import Weights

_TABLE_ROWS = 16  # a multiple, for which a GPU's products are fastest


class Model(Protocol):
    vocab_size: int

    def new_cache(self, blocks: int) -> list[LayerCache]: ...

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Array:
        """Runs one pass, and returns the logits after each of the batch's scored tokens.

        Each rank has an equal run of their columns. Those past the vocabulary are −∞.
        """


class Decoder:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        kernels: Kernels,
        max_positions: int,
        quantization: Quantization = EXACT,
        ranks: Ranks = ALONE,
    ) -> None:
        self.vocab_size = shape.vocab_size
        self._shape, self._kernels, self._ranks = shape, kernels, ranks
        layers = Layers(shape, weights, kernels, ranks, quantization)

        # Ranks have equal runs of the vocabulary, and after it zeros, for the others' tokens.
        self._run = self._table_height = shape.vocab_size
        if ranks.count > 1:
            self._run = -(-shape.vocab_size // (ranks.count * _TABLE_ROWS)) * _TABLE_ROWS
            self._table_height = self._run + _TABLE_ROWS
        own = range(shape.vocab_size)[ranks.index * self._run :][: self._run]
        self._own_tokens = len(own)
        self._embedding = self._head = layers.table("model.embed_tokens", own, self._table_height)
        if not shape.tied_embeddings or weights.has_own_head():
            self._head = layers.table("lm_head", own, self._table_height)

        rope = kernels.constant(torch.from_numpy(shape.rope.table(shape.head_dim, max_positions)))
        self._layers = [
            (layers.attention(i, rope), layers.feed_forward(i)) for i in range(shape.layers)
        ]
        self._norm = layers.norm("model.norm")
        self._lora_slots = 0

    def add_lora_slots(self, slots: int, max_rank: int) -> AdapterBank:
        """Makes room for that many, before the first pass."""
        bank = AdapterBank(self._shape, self._kernels, self._ranks, slots, max_rank)
        self._layers, self._lora_slots = list(starmap(bank.adapted, enumerate(self._layers))), slots
        return bank

    def new_cache(self, blocks: int) -> list[LayerCache]:
        kv_heads, head_dim = len(self._ranks.share(self._shape.kv_heads)), self._shape.head_dim
        return [self._kernels.layer_cache(blocks, kv_heads, head_dim) for _ in self._layers]

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Array:
        kernels, all_reduce = self._kernels, self._ranks.all_reduce
        batch = kernels.stage(batch)
        mapping = kernels.lora_mapping(batch, self._lora_slots) if self._lora_slots else None
        x = all_reduce(kernels.embed(self._embedding, self._table_rows(batch.tokens)))
        for (attention, mlp), layer_cache in zip(self._layers, cache, strict=True):
            x += all_reduce(kernels.attention(x, attention, layer_cache, batch, mapping))
            x += all_reduce(
                kernels.mlp(x, mlp, mapping) if isinstance(mlp, Mlp) else kernels.experts(x, mlp)
            )
        logits = kernels.logits(x, batch.scored, self._norm, self._head, self._table_height)
        if self._own_tokens < self._run:
            logits[:, self._own_tokens :] = -math.inf
        return logits[:, : self._run]

    def _table_rows(self, tokens: Array) -> Array:
        if self._ranks.count == 1:
            return tokens
        return (tokens - self._ranks.index * self._run).clip(-1, self._run) % (self._run + 1)


def add_lora_slots(model: Model, slots: int, max_rank: int) -> AdapterBank | None:
    return model.add_lora_slots(slots, max_rank) if slots and isinstance(model, Decoder) else None
