"""Times each policy's decoding, the policies taking turns."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Outcome
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.trial.pair import Pair
from spectre_ray.trial.script import Script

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
    def __init__(self, target: Engine, drafter: Engine, script: Script, turns: int) -> None:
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
        engine = pair.engine
        self._prefill(engine, cell)
        for index in range(_WARM_ROUNDS + _TIMED_ROUNDS):
            if len(engine.generations) < cell.batch:
                break
            started = time.perf_counter_ns()
            tokens = sum(len(output.tokens) for output in pair.target.round())
            if index >= _WARM_ROUNDS:
                yield tokens, time.perf_counter_ns() - started
        for request_id in list(engine.generations):
            engine.remove(request_id)
        pair.target.remote.close_sessions()
        pair.draft()

    def _prefill(self, engine: Engine, cell: Cell) -> None:
        """Without a pass, and behind the target's back so that it learns no cost from it."""
        for seed in (next(self._seeds) for _ in range(cell.batch)):
            prompt = [self._script.token(seed, position) for position in range(cell.context)]
            engine.add(Request(str(seed), prompt, ANSWER_TOKENS, Sampling(seed=seed)))
        engine.scheduler.admit()
        plan = engine.scheduler.plan(2 * cell.batch * cell.context, {})
        engine.commit(
            plan, [self._script.verify(row.pick) if row.pick else Outcome() for row in plan]
        )
