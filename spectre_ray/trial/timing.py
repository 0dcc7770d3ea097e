"""Times each policy's decoding, the policies taking turns."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Request
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.trial.pair import Pair

POLICIES = (Policy.OFF, Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID, Policy.AUTO)
ANSWER_TOKENS = 128
SPARE_TOKENS = ANSWER_TOKENS + MAX_GAMMA  # of KV, beyond a context
_WARM_ROUNDS = 3  # in which the drafter's sessions open
_TIMED_ROUNDS = 16


class Cell(NamedTuple):
    batch: int
    context: int


class Rate(NamedTuple):
    tokens_per_s: float
    tokens_per_round: float  # for each request


def longest_context(batch: int, kv_blocks: int, window: int) -> int:
    return min(kv_blocks // batch * BLOCK_TOKENS, window) - SPARE_TOKENS


class Timer:
    def __init__(self, target: Engine, drafter: Engine, script: RandomScript, turns: int) -> None:
        self._script, self._turns, self._seeds = script, turns, count()
        self._pairs = {
            policy: Pair(target, drafter, Borrowing(policy, compression=Compression.OFF))
            for policy in POLICIES
        }

    def measure(self, cell: Cell) -> dict[Policy, Rate]:
        """The first turn is not counted: kernels compile in it, and `auto` learns the costs."""
        totals: dict[Policy, Counter[str]] = {policy: Counter() for policy in POLICIES}
        for turn in range(1 + self._turns):
            for policy in POLICIES[turn % len(POLICIES) :] + POLICIES[: turn % len(POLICIES)]:
                for tokens, round_ns in self._decode(self._pairs[policy], cell):
                    totals[policy].update(
                        {"tokens": tokens, "ns": round_ns, "rounds": 1} if turn else {}
                    )
        return {
            policy: Rate(
                1e9 * total["tokens"] / total["ns"], total["tokens"] / total["rounds"] / cell.batch
            )
            for policy, total in totals.items()
        }

    def _decode(self, pair: Pair, cell: Cell) -> Iterator[tuple[int, int]]:
        """Yields each timed round's tokens and nanoseconds, while the batch is whole."""
        engine, scheduler = pair.engine, pair.engine.scheduler
        self._prefill(engine, cell)
        for index in range(_WARM_ROUNDS + _TIMED_ROUNDS):
            before, started = int(scheduler.length.sum()), time.perf_counter_ns()
            pair.round()
            round_ns = time.perf_counter_ns() - started
            if len(scheduler.running) < cell.batch:
                break
            if index >= _WARM_ROUNDS:
                yield int(scheduler.length.sum()) - before, round_ns
        for request_id in list(engine.generations):
            engine.remove(request_id)
        pair.round()
        pair.draft()

    def _prefill(self, engine: Engine, cell: Cell) -> None:
        """Without a pass, and behind the target's back so that it learns no cost from it."""
        for seed in (next(self._seeds) for _ in range(cell.batch)):
            prompt = np.random.default_rng(seed).choice(self._script.words, cell.context)
            engine.add(Request(str(seed), prompt.tolist(), ANSWER_TOKENS))
        engine.admit()
        plan = engine.scheduler.plan(2 * cell.batch * cell.context)
        engine.commit(plan, ScriptedRunner(self._script).launch(engine.slots, plan)())
