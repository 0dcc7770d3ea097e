"""Runs a plan on a model. With what it is given, the only part of the engine that holds tensors."""

from collections.abc import Callable

import numpy as np

from spectre_ray.engine.concluding import conclude
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Outcome, Pick, Plan, Row
from spectre_ray.engine.request import Sampling
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.interface import Array
from spectre_ray.kernels.jit import compile_lock
from spectre_ray.kernels.noise import uniform


class Runner:
    def __init__(
        self, passes: Passes, conclude: Callable[[Plan, Array], list[Outcome]] = conclude
    ) -> None:
        self._passes, self._conclude = passes, conclude

    def warm_up(self) -> None:
        """Compiles or loads every kernel. Call it before any KV block is in use."""
        with compile_lock():
            for int8 in (False, True):
                # With a bias, so that a GPU's replica too compiles the host's sampler.
                for sampling in (Sampling(1.0, top_p=0.9), Sampling(1.0, logit_bias={0: 1.0})):
                    pick = Pick(sampling, position=1, with_confidence=int8)
                    self.step([Row("warm-up", 0, [0], [0], pick, int8=int8)])
            uniform(np.uint64(0), 0)

    def step(self, plan: Plan) -> list[Outcome]:
        # Int8 rows ride in an exact pass if there is one: its weights are being read anyway.
        logits = self._passes.run(self._batch(plan), int8=all(row.int8 for row in plan))
        return self._conclude(plan, logits)

    def _batch(self, plan: Plan) -> Batch:
        runs, scored, start = [], [], 0
        for row in plan:
            runs.append(Run(row.tokens + row.draft.tokens, row.start, row.blocks))
            scored += [start + index for index in row.wanted_logits]
            start += len(runs[-1].tokens)
        batch = Batch.of(runs, scored)
        # A partner with a larger embedding table can send ids beyond ours. Such a draft is
        # rejected and such a context only makes for poor drafts, so any stand-in will do.
        batch.tokens[batch.tokens >= self._passes.vocab_size] = 0
        return batch
