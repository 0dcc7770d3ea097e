"""A model, its int8 copy and their KV cache, as one rank holds them."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from spectre_ray.kernels.batch import Batch, Extent
from spectre_ray.kernels.gpu.checks import GRAPHS, Vetting
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.gpu.graphs import Graphs
from spectre_ray.kernels.interface import Array
from spectre_ray.kernels.torch_backend import staged
from spectre_ray.models.decoder import Model
from spectre_ray.models.ranks import ALONE, Ranks


class Passes:
    def __init__(
        self, model: Model, kv_blocks: int, int8_copy: Model | None = None, ranks: Ranks = ALONE
    ) -> None:
        self.vocab_size, self.kv_blocks = model.vocab_size, kv_blocks
        self.is_whole = ranks.count == 1
        self._ranks = ranks
        cache = model.new_cache(kv_blocks)
        self._forwards: list[Callable[[Batch], Array]] = [
            partial(each.forward, cache=cache) for each in (model, int8_copy) if each
        ]

    def run(self, batch: Batch, int8: bool = False, tokens: Array | None = None) -> Array:
        """On rank 0, while the others `follow`. Returns the logits.

        If it `is_whole`, `tokens` on its GPU may stand in for the batch's.
        """
        self._ranks.announce(batch, int8)
        if tokens is None:
            return self._forward(batch, int8)
        if isinstance(forward := self._forwards[-1 if int8 else 0], Graphs):
            return forward(batch, tokens)
        return forward(staged(batch, tokens.device)._replace(tokens=tokens))

    def follow(self) -> NoReturn:
        while True:
            self._forward(*self._ranks.hear())

    def record_graphs(self, gpu: Gpu, largest: Extent, vetting: Vetting) -> None:
        graphs = [Graphs(forward, gpu, largest) for forward in self._forwards]
        # A rank that fails within a pass leaves the others waiting for it, and cannot go on.
        mid_pass = Exception if self._ranks.count == 1 else AssertionError
        if all(
            vetting.passes(GRAPHS, each.rehearse, mid_pass)
            and vetting.passes(GRAPHS, each.record)
            and vetting.passes(GRAPHS, partial(each.check, self.kv_blocks), mid_pass)
            for each in graphs
        ):
            self._forwards = list(graphs)

    def _forward(self, batch: Batch, int8: bool) -> Array:
        return self._forwards[-1 if int8 else 0](batch)
