"""Runs a plan on a model. The only part of the engine that holds tensors."""

from itertools import accumulate

import numpy as np

from spectre_ray.engine import sampler
from spectre_ray.engine.adjusting import adjust
from spectre_ray.engine.plan import Outcome, Pick, Plan, Row
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.scoring import score
from spectre_ray.engine.verifier import verify
from spectre_ray.kernels.interface import Batch, Floats
from spectre_ray.kernels.jit import compile_lock
from spectre_ray.kernels.noise import uniform
from spectre_ray.models.llama import Llama


class Runner:
    def __init__(self, model: Llama, kv_blocks: int, int8_copy: Llama | None = None) -> None:
        self._model = model
        self._int8_model = int8_copy or model
        self._cache = model.new_cache(kv_blocks)

    def warm_up(self) -> None:
        """Compiles or loads every kernel. Call it before any KV block is in use."""
        with compile_lock():
            for int8 in (False, True):
                pick = Pick(Sampling(temperature=1.0), position=1, with_confidence=int8)
                self.step([Row("warm-up", 0, [0], [0], pick, int8=int8)])
            uniform(np.uint64(0), 0)

    def step(self, plan: Plan) -> list[Outcome]:
        batch = self._batch(plan)
        wanted = [_wanted_logits(row) for row in plan]
        starts = batch.starts.tolist()
        scored = [
            start + index for start, own in zip(starts, wanted, strict=False) for index in own
        ]
        # Int8 rows ride in an exact pass if there is one: its weights are being read anyway.
        model = self._int8_model if all(row.int8 for row in plan) else self._model
        logits = model.forward(batch, self._cache, np.array(scored, np.int32))
        return [
            _conclude(row, logits[end - len(own) : end])
            for row, own, end in zip(plan, wanted, accumulate(map(len, wanted)), strict=True)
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


def _wanted_logits(row: Row) -> list[int]:
    """Which of a row's tokens need the logits after them: to score a prompt, then to pick."""
    picking = range(len(row.tokens) - 1, len(row.tokens) + len(row.draft)) if row.pick else ()
    return [*range(len(row.following)), *picking]


def _conclude(row: Row, logits: Floats) -> Outcome:
    pick = row.pick
    if pick and pick.propose:
        token, proposal = sampler.propose(adjust(logits[0], pick, 0), pick.sampling, pick.position)
        # Of the distribution and not of the token, whose value must not decide if it is verified.
        return Outcome([token], proposal, confidence=max(proposal.probabilities))
    if pick and pick.with_confidence:
        adjusted = adjust(logits[0], pick, 0)
        token, confidence = sampler.pick_with_confidence(adjusted, pick.sampling, pick.position)
        return Outcome([token], confidence=confidence)
    tokens = verify(logits[len(row.following) :], pick) if pick else []
    if row.logprobs is None:
        return Outcome(tokens)
    scored = zip(logits, row.following + tokens, strict=False)
    return Outcome(tokens, scores=[score(each, token, row.logprobs) for each, token in scored])
