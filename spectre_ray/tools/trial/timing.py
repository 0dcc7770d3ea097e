"""Times each policy's decoding, the policies taking turns."""

import math
import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Request
from spectre_ray.engine.slots import Ints, blocks_for
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.tools.trial.pair import LocalPair

POLICIES = (Policy.OFF, Policy.ORDINARY, Policy.AUTO)  # the others need a second GPU
ANSWER_TOKENS = 128
SPARE_TOKENS = ANSWER_TOKENS + MAX_GAMMA  # of KV, beyond a context
_WARM_ROUNDS = 3  # in which the drafter's sessions open
_TIMED_ROUNDS = 16
_ROWS_IN_A_TURN = 8  # a smaller batch takes more turns, to even out the luck of its drafts
_TURN_S = 8  # but only while they fit in this time for each turn that was asked for


class Cell(NamedTuple):
    batch: int
    context: int


class Throughput(NamedTuple):
    tokens_per_s: float
    error: float  # its standard error over the turns, as a share of it
    tokens_per_round: float  # for each request


def largest_batch(context: int, kv_blocks: int) -> int:
    return int(kv_blocks // blocks_for(context + SPARE_TOKENS))


class Timer:
    def __init__(self, target: Engine, drafter: Engine, script: RandomScript, turns: int) -> None:
        self._script, self._turns, self._seeds = script, turns, count()
        self._pairs = {
            policy: LocalPair(target, drafter, Borrowing(policy, compression=Compression.OFF))
            for policy in POLICIES
        }

    def measure(self, cell: Cell) -> dict[Policy, Throughput]:
        """The first turn is not counted: kernels compile in it, and `auto` learns the costs."""
        turns: dict[Policy, list[Ints]] = {policy: [] for policy in POLICIES}
        deadline = time.monotonic() + self._turns * _TURN_S
        for turn in range(1 + self._turns * max(1, _ROWS_IN_A_TURN // cell.batch)):
            if turn > self._turns and time.monotonic() > deadline:
                break
            for policy in POLICIES[turn % len(POLICIES) :] + POLICIES[: turn % len(POLICIES)]:
                rounds = [(*each, 1) for each in self._decode(self._pairs[policy], cell)]
                turns[policy].append(np.sum(rounds, axis=0))
        return {policy: _rate(np.array(each[1:]), cell) for policy, each in turns.items()}

    def _decode(self, pair: LocalPair, cell: Cell) -> Iterator[tuple[int, int]]:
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


def _rate(turns: Ints, cell: Cell) -> Throughput:
    """Each turn has its tokens, nanoseconds and rounds."""
    (tokens, ns, rounds), rates = turns.sum(axis=0).tolist(), turns[:, 0] / turns[:, 1]
    error = rates.std(ddof=1) / rates.mean() / len(rates) ** 0.5 if len(rates) > 1 else math.nan
    return Throughput(1e9 * tokens / ns, float(error), tokens / rounds / cell.batch)
