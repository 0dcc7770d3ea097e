"""A target and its drafter on a simulated machine, for tests of what `auto` chooses."""

from dataclasses import dataclass

from msgspec.structs import replace

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.memory_fleet import make_engine, make_request, paired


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


class Pair:
    def __init__(self, target, drafter, machine, policy=Policy.AUTO):
        limits = {"max_model_len": 512, "free_tokens": machine.guessed_free_tokens}
        engines = (make_engine(folder, **limits) for folder in (target, drafter))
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
        self.is_misled = False  # whether every token that the drafter picks is changed
        self._step, self.drafter.run_plan = self.drafter.run_plan, self._draft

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

    def _draft(self, plan):
        return [
            replace(each, tokens=[(token + self.is_misled) % VOCAB_SIZE for token in each.tokens])
            for each in self._step(plan)
        ]


def unrepetitive(count, max_tokens, first=0, temperature=1.0):
    """Requests whose text never falls into a loop, so that copying gains nothing."""
    return [
        make_request(n, max_tokens, sampling=Sampling(temperature, seed=n, frequency_penalty=1.0))
        for n in range(first, first + count)
    ]
