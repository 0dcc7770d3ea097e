"""Real engines on the simulator's network, which here can misbehave and keeps a record.

Unless a test names a policy, it is hybrid, which drafts whatever the costs.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models

from spectre_ray.channel.lease import Address
from spectre_ray.channel.messages import FrameError, decode, encode
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.loading import load_engine
from spectre_ray.engine.request import Request, merged
from spectre_ray.engine.setup import Setup
from spectre_ray.kernels.interface import Quantization
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.sim import network

LIMITS = {"max_model_len": 256, "kv_blocks": 128}
WORDS = 30_000
"""That a scripted engine knows: so many that its text does not repeat, and nothing is copied."""


def make_engine(folder, threads=1, quantization="none", int8_copy=False, lora_slots=0, **limits):
    rounding = {"quantization": Quantization(quantization), "int8_copy": int8_copy}
    setup = Setup(threads=threads, lora_slots=lora_slots, max_adapter_rank=9, **rounding)
    return load_engine(Checkpoint(folder), setup, Limits(**LIMITS | limits))


def scripted_engine(acceptance=0.8, words=WORDS, **limits):
    """Has no weights, and is quick. Token 7 reads " w7", and `acceptance` is of its own drafts."""
    script = RandomScript(np.arange(words, dtype=np.int32), acceptance)
    return Engine(ScriptedRunner(script), _word_tokenizer(), frozenset(), Limits(**LIMITS | limits))


@cache
def _word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f" w{i}": i for i in range(WORDS)}, " w0"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def make_request(number=0, max_tokens=60, prompt_tokens=10, **fields):
    """Request "r<number>". Its prompt is its own from the first token, and it runs to its limit."""
    prompt = [3 + (17 * number + i * (i + 1) // 2) % 251 for i in range(prompt_tokens)]
    return Request(f"r{number}", prompt, max_tokens, **{"ignore_eos": True} | fields)


@dataclass
class Faults:
    """The chance of each, for every frame. Delays reorder frames."""

    loss: float = 0
    delay: float = 0
    duplication: float = 0
    corruption: float = 0
    max_delay_s: float = 0.5
    seed: int = 0


class Row(NamedTuple):
    """One slot's part in a pass."""

    request: str | None  # its id, in the node's own rows
    lease: str | None  # its id, in the rows that the node drafts for
    slot: int
    start: int  # tokens that were in the KV cache already
    tokens: list[int]  # without the draft
    draft: list[int]  # a drafter's tokens, and then the copied ones
    drafted: int
    picks: bool  # false in mid-prompt
    steps: int  # above 1 if they are chained
    int8: bool  # of the whole pass

    @property
    def copied(self):
        return len(self.draft) - self.drafted


def plan_rows(engine, plan, lease_of=lambda slot: None):
    """A plan that has yet to be committed, as a list of rows."""
    rows, columns = [], (plan.slots, plan.starts, plan.counts, plan.picks, plan.drafted, plan.steps)
    for slot, start, count, picks, drafted, steps in zip(*map(list, columns), strict=True):
        run = engine.slots.tokens[slot, start : start + count].tolist()
        own, end = engine.scheduler.running.get(slot), count - max(picks - 1, 0)
        owners = (own.request.id, None) if own else (None, lease_of(slot))
        numbers = int(drafted), bool(picks), int(steps), plan.int8
        rows.append(Row(*owners, int(slot), int(start), run[:end], run[end:], *numbers))
    return rows


class Node(network.Node):
    """Its every pass takes `step_s`, plus `token_s` for each token past `free_tokens`."""

    def __init__(self, fleet, name, engine, step_s, token_s, borrowing, lending, is_async):
        super().__init__(fleet, name, engine, self._seconds, borrowing, lending, is_async=is_async)
        self.step_s, self.token_s, self.free_tokens = step_s, token_s, 0
        self.plans = []  # every pass that it ran, as a list of rows

    @property
    def status(self):
        return self.worker.status(Address("", None, ""))

    def _seconds(self, plan):
        shares = self.worker.drafter.sessions.by_lease(plan.slots)
        lease_of = {slot: lease for lease, slots in shares.items() for slot in slots}
        self.plans.append(plan_rows(self.engine, plan, lease_of.get))
        further = [np.count_nonzero(plan.steps > step) for step in range(1, plan.steps.max())]
        sizes = [plan.counts.sum(), *further]
        return float(sum(self.step_s + self.token_s * max(0, n - self.free_tokens) for n in sizes))


class MemoryFleet(network.Network):
    def __init__(self, faults=None):
        super().__init__()
        self.sent = []  # (lease id, message), before any fault
        self.faults = faults or Faults()
        self._random = random.Random(self.faults.seed)

    def add(self, name, engine, step_s=0.1, token_s=0.0, lending=None, is_async=False, **borrowing):
        settings = Borrowing(**{"policy": Policy.HYBRID} | borrowing), lending or Lending()
        return Node(self, name, engine, step_s, token_s, *settings, is_async)

    def run(self, until=None):
        """Runs until `until()` holds, or else until every request has finished."""
        until = until or (lambda: not any(node.engine.generations for node in self.nodes.values()))
        for _ in range(200_000):
            if until():
                return
            self.advance()
        raise AssertionError("the fleet made no progress")

    def idle(self, seconds):
        end = max(node.now for node in self.nodes.values()) + seconds
        self.run(lambda: all(node.frozen or node.now >= end for node in self.nodes.values()))

    def answer(self, request_id):
        return merged(self.outputs[request_id])

    def messages(self, kind):
        return [message for _, message in self.sent if isinstance(message, kind)]

    def run_to(self, request_id, tokens):
        """Runs until the request has at least this many tokens."""
        outputs = self.outputs[request_id]
        self.run(lambda: outputs and outputs[-1].usage.completion_tokens >= tokens)

    def longest_gap_s(self, request_id):
        return max(later - at for at, later in pairwise(self.output_times[request_id]))

    def send(self, sender, lease_id, message):
        self.sent.append((lease_id, message))
        super().send(sender, lease_id, message)

    def _carry(self, message):
        chance, faults = self._random.random, self.faults
        for _ in range((chance() >= faults.loss) * (1 + (chance() < faults.duplication))):
            frame = bytearray(encode(message))
            if chance() < faults.corruption:
                frame[self._random.randrange(len(frame))] ^= 1 << self._random.randrange(8)
            delay_s = chance() * faults.max_delay_s if chance() < faults.delay else 0
            with suppress(FrameError):
                yield delay_s, decode(bytes(frame))


def paired(
    target_engine,
    drafter_engine,
    *,
    draft_step_s=0.01,
    faults=None,
    lending=None,
    is_async=False,
    **borrowing,
):
    """The usual pair: returns the fleet, its target and its drafter."""
    fleet = MemoryFleet(faults)
    target = fleet.add("target", target_engine, is_async=is_async, **borrowing)
    drafter = fleet.add("drafter", drafter_engine, draft_step_s, lending=lending, is_async=is_async)
    fleet.pair((target, drafter))
    return fleet, target, drafter


def plain(engine, request):
    """A request's whole answer, alone and with no drafter."""
    fleet = MemoryFleet()
    fleet.add("plain", engine, policy=Policy.OFF).submit(request)
    fleet.run()
    engine.runner = fleet.nodes["plain"].runner.runner
    return fleet.answer(request.id)
