"""Runs a plan on a model. The only part of the engine that holds tensors."""

from itertools import accumulate

import numpy as np

from spectre_ray.engine import sampler
from spectre_ray.engine.plan import Outcome, Pick, Plan, Row
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.verifier import verify
from spectre_ray.kernels.interface import Batch, Floats
from spectre_ray.kernels.jit import compile_lock
from spectre_ray.kernels.noise import uniform
from spectre_ray.models.llama import Llama


class Runner:
    def __init__(self, model: Llama, kv_blocks: int) -> None:
        self._model = model
        self._cache = model.new_cache(kv_blocks)

    def warm_up(self) -> None:
        """Compiles or loads every kernel. Call it before any KV block is in use."""
        with compile_lock():
            self.step([Row("warm-up", 0, [0], [0], Pick(Sampling(temperature=1), position=1))])
            uniform(np.uint64(0), 0)

    def step(self, plan: Plan) -> list[Outcome]:
        batch = self._batch(plan)
        widths = [1 + len(row.draft) if row.pick else 0 for row in plan]
        scored = [
            index
            for end, width in zip(batch.starts[1:].tolist(), widths, strict=True)
            for index in range(end - width, end)
        ]
        logits = self._model.forward(batch, self._cache, np.array(scored, np.int32))
        return [
            _choose(logits[end - width : end], row.pick) if row.pick else Outcome()
            for row, width, end in zip(plan, widths, accumulate(widths), strict=True)
        ]

    def _batch(self, plan: Plan) -> Batch:
        runs = [row.tokens + row.draft.tokens for row in plan]
        tokens = np.array([token for run in runs for token in run], np.int32)
        # A partner with a larger embedding table can send ids beyond ours. Such a draft is
        # rejected and such a context only makes for poor drafts, so any stand-in will do.
        tokens[tokens >= self._model.architecture.vocab_size] = 0
        positions = [
            row.start + i for row, run in zip(plan, runs, strict=True) for i in range(len(run))
        ]
        tables = np.zeros((len(plan), max(len(row.blocks) for row in plan)), np.int32)
        for table, row in zip(tables, plan, strict=True):
            table[: len(row.blocks)] = row.blocks
        starts = list(accumulate(map(len, runs), initial=0))
        return Batch(tokens, np.array(positions, np.int32), np.array(starts, np.int32), tables)


def _choose(logits: Floats, pick: Pick) -> Outcome:
    if pick.propose:
        token, proposal = sampler.propose(logits[0], pick.sampling, pick.position)
        return Outcome([token], proposal)
    return Outcome(verify(logits, pick))
