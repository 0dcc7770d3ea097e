"""A model, its int8 copy and their KV cache, as one rank holds them.

Rank 0 announces each call that the others must take part in, and they `follow`.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from spectre_ray.engine.lora_slots import LoraSlots
from spectre_ray.engine.slots import Ints, Tokens
from spectre_ray.kernels.batch import Batch, Extent
from spectre_ray.kernels.gpu.checks import Vetting
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.gpu.graphs import Graphs
from spectre_ray.kernels.gpu.logits import Asked, Edits, edited, stage_draws
from spectre_ray.kernels.interface import Array, Floats
from spectre_ray.kernels.reference import REFERENCE, Ops, Shard
from spectre_ray.kernels.torch_backend import staged, upload
from spectre_ray.models.adapter_bank import AdapterBank
from spectre_ray.models.decoder import Model
from spectre_ray.models.ranks import ALONE, Ranks


class _Call(IntEnum):
    RUN = 0
    RUN_INT8 = 1
    GATHER = 2
    PICK = 3
    INSTALL = 4
    HISTORY = 5


class Passes:
    def __init__(
        self,
        model: Model,
        kv_blocks: int,
        int8_copy: Model | None = None,
        ranks: Ranks = ALONE,
        ops: Ops = REFERENCE,
        adapters: AdapterBank | None = None,
    ) -> None:
        self.adapters = adapters
        self.vocab_size, self.kv_blocks, self.ops = model.vocab_size, kv_blocks, ops
        self.is_whole = ranks.count == 1
        self._ranks = ranks
        cache = model.new_cache(kv_blocks)
        self._forwards: list[Callable[[Batch], Array]] = [
            partial(each.forward, cache=cache) for each in (model, int8_copy) if each
        ]

    def run(self, batch: Batch, int8: bool = False, tokens: Tensor | None = None) -> Array:
        """Returns this rank's columns of the logits, which are valid until the next pass.

        If it `is_whole`, `tokens` on its GPU may stand in for the batch's.
        """
        self._ranks.announce(_Call.RUN_INT8 if int8 else _Call.RUN, batch)
        forward = self._forwards[-1 if int8 else 0]
        if tokens is None:
            return forward(batch)
        if isinstance(forward, Graphs):
            return forward(batch, tokens)
        return forward(staged(batch, tokens.device, tokens))

    def gather(self, logits: Array, rows: Ints | None = None) -> Array:
        """Every column of the last pass's logits. On a GPU, `rows` may choose among them."""
        self._ranks.announce(_Call.GATHER, [] if rows is None else [rows])
        if rows is not None:
            logits = logits[upload(logits.device, rows)[0]]
        return self._ranks.all_gather(logits)[:, : self.vocab_size]

    def stage_history(self, tokens: Tokens, device: torch.device) -> Tensor:
        """Puts the tokens that the next picks' penalties count on every rank's device."""
        self._ranks.announce(_Call.HISTORY, [tokens])
        return upload(device, tokens)[0]

    def pick(
        self,
        logits: Tensor,
        asked: Asked,
        edits: Edits | None = None,
        history: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`Ops.pick`, from the last pass's logits. Ranks share as few of them as will do."""
        self._ranks.announce(_Call.PICK, [*asked, *(edits or ())])
        shard = Shard(self._ranks.index * logits.shape[1], self._ranks.all_gather)
        if edits:
            own, asked = logits[upload(logits.device, asked.rows)[0]], asked.in_order()
            logits = edited(own, edits, history, self.ops.penalise, shard.first)
        return self.ops.pick(logits, stage_draws(logits, asked, shard), shard)

    def lora_slots(self) -> LoraSlots | None:
        bank = self.adapters
        return LoraSlots(bank.slots, bank.read, self.install) if bank else None

    def install(self, slot: int, factors: Sequence[Floats]) -> None:
        """The other ranks are sent an adapter, so only rank 0 needs its files."""
        assert self.adapters
        self._ranks.announce(_Call.INSTALL, [np.array([slot]), *factors])
        self.adapters.install(slot, factors)

    def follow(self) -> NoReturn:
        logits: Array = np.empty(0)
        history, count = None, len(Asked._fields)
        while True:
            match self._ranks.hear():
                case _Call.GATHER, arrays:
                    self.gather(logits, *arrays)
                case _Call.PICK, arrays:
                    edits = Edits(*arrays[count:]) if arrays[count:] else None
                    self.pick(logits, Asked(*arrays[:count]), edits, history)
                case _Call.HISTORY, [tokens]:
                    history = self.stage_history(tokens, logits.device)
                case _Call.INSTALL, [slot, *factors]:
                    self.install(int(slot[0]), factors)
                case call, arrays:
                    logits = self.run(Batch(*arrays), call == _Call.RUN_INT8)

    def record_graphs(self, gpu: Gpu, largest: Extent, vetting: Vetting) -> str | None:
        """Returns why it cannot, if so."""
        graphs = [Graphs(forward, gpu, largest) for forward in self._forwards]
        # A rank that fails within a pass leaves the others waiting for it, and cannot go on.
        mid_pass = Exception if self._ranks.count == 1 else AssertionError
        for each in graphs:
            if cause := (
                vetting.failure_of(each.rehearse, mid_pass)
                or vetting.failure_of(each.record)
                or vetting.failure_of(partial(each.check, self.kv_blocks), mid_pass)
            ):
                return f"graphs failed ({cause})"
        self._forwards = list(graphs)
        return None
