"""A target and its drafter on a simulated machine, for tests of what `auto` chooses."""

from dataclasses import dataclass

import numpy as np

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import typed
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.sim.network import Network, Node
from tests.support.memory_fleet import WORDS, make_request, paired, scripted_engine

SYNTHETIC_TARGET_MS = {1: 20, 640: 24, 2048: 70}
SYNTHETIC_DRAFTER_MS = {1: 1.2, 256: 1.5, 2048: 6}


@dataclass(frozen=True)
class Machine:
    """A pass is flat for `free_tokens`, and then linear."""

    pass_s: float = 0.1
    token_s: float = 0.004
    free_tokens: int = 8
    draft_step_s: float = 0.008
    shares_cores: bool = False
    guessed_free_tokens: int = 6

    def seconds(self, tokens):
        return self.pass_s + self.token_s * max(0, tokens - self.free_tokens)


@dataclass(frozen=True, eq=False)
class _Script(RandomScript):
    """Its every guess is wrong for the request that has one seed, however sure it is."""

    wrong_for_seed: int | None = None

    def guesses(self, requests, positions):
        tokens, confidences = super().guesses(requests, positions)
        is_misled = np.array([[each.seed == self.wrong_for_seed] for each in requests])
        return (tokens + is_misled) % WORDS, confidences


class Pair:
    def __init__(self, machine, acceptance=1.0, policy=Policy.AUTO):
        limits = {"max_model_len": 512, "free_tokens": machine.guessed_free_tokens}
        engines = (scripted_engine(**limits) for _ in range(2))
        self.fleet, self.target, self.drafter = paired(
            *engines,
            draft_step_s=machine.draft_step_s,
            step_s=machine.pass_s,
            token_s=machine.token_s,
            policy=policy,
        )
        self.target.free_tokens = self.drafter.free_tokens = machine.free_tokens
        self.drafter.token_s = machine.token_s * machine.draft_step_s / machine.pass_s
        self.target.neighbour = self.drafter if machine.shares_cores else None
        self.fleet.pair()  # a lease says whether the cores are shared
        self.fleet.pair((self.target, self.drafter))
        self.set_acceptance(acceptance)

    def set_acceptance(self, acceptance, wrong_for_seed=None):
        script = _Script(np.arange(WORDS, dtype=np.int32), acceptance, wrong_for_seed)
        self.drafter.runner.runner = ScriptedRunner(script)

    def time(self, *requests):
        """Simulated seconds from their arrival to their last token."""
        started = self.target.now
        self.target.submit(*requests)
        self.fleet.run()
        return self.target.now - started

    def rate(self, requests, tokens):
        """Tokens a second over `tokens`, after a first five passes and before any straggler."""

        def committed():
            return sum(each[-1].usage.completion_tokens for each in self.fleet.outputs.values())

        self.target.submit(*requests)
        self.fleet.run(lambda: len(self.target.plans) >= 5)
        before, started = committed(), self.target.now
        self.fleet.run(lambda: committed() >= before + tokens)
        return (committed() - before) / (self.target.now - started)


def make_requests(count, max_tokens, first=0, **fields):
    return [
        make_request(n, max_tokens, sampling=Sampling(1.0, seed=n), **fields)
        for n in range(first, first + count)
    ]


def synthetic_rate(
    policy,
    rows,
    tokens,
    acceptance=0.8,
    pass_ms=None,
    kv_tokens=500_000,
    to_the_end=False,
    first_ms=None,
):
    """Simulated tokens a second on two emulated GPUs whose pass stays flat for 640 tokens.

    It is over the first `tokens` of the mean request, after its first, or else `to_the_end`.
    `first_ms` are the target's costs for ten passes before that.
    """
    network = Network(latency_s=2e-4)

    def node(name, timings, kv_tokens):
        limits = {"max_model_len": 2048, "max_running_requests": 128, "max_batch_tokens": 2048}
        engine = scripted_engine(
            acceptance, kv_blocks=blocks_for(kv_tokens), free_tokens=GPU_FREE_TOKENS, **limits
        )
        costs, settings = typed(timings, on_gpu=True), (Borrowing(policy), Lending())
        return Node(network, name, engine, costs.seconds, *settings, lambda plan: 5e-4, True)

    target = node("target", pass_ms or SYNTHETIC_TARGET_MS, kv_tokens)
    network.pair((target, node("drafter", SYNTHETIC_DRAFTER_MS, 500_000)))
    target.submit(*make_requests(rows, tokens if to_the_end else 2000, interval_s=60))
    length = target.engine.scheduler.length
    if to_the_end:
        while target.engine.generations:
            network.advance()
        return rows * tokens / target.now

    if first_ms:
        usual, target._pass_s = target._pass_s, typed(first_ms, on_gpu=True).seconds
        while target.passes < 10:
            network.advance()
        target._pass_s = usual
    while not target.passes:
        network.advance()
    started, before = target.now, length.sum()
    while length.sum() < before + rows * tokens:
        network.advance()
    return float((length.sum() - before) / (target.now - started))
