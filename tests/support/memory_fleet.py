"""Real workers on simulated time, joined by a network in memory that can misbehave.

Each worker has its own clock, as if it had its own core. Whoever is furthest behind goes next,
and a target that waits for drafts lets its drafters run meanwhile. Unless a test names a policy,
it is hybrid, which drafts whatever the costs.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from spectre_ray.channel.lease import Address, Lease
from spectre_ray.channel.messages import FrameError, decode, encode
from spectre_ray.controller.controller import Policy
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.loading import load_engine
from spectre_ray.engine.request import Request, merged
from spectre_ray.engine.setup import Setup
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.speculation.commands import Assign, Submit
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.worker import Worker

_TICK_S = 1e-4


def make_engine(folder, threads=1, int8=False, int8_copy=False, **limits):
    limits = {"max_model_len": 256, "kv_blocks": 128} | limits
    return load_engine(
        Checkpoint(folder), Setup(threads=threads, int8=int8, int8_copy=int8_copy), Limits(**limits)
    )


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


class Node:
    """A worker whose every pass takes `step_s`, plus `token_s` for each token past `free_tokens`.

    A `neighbour` is a drafter on the same cores: what it runs during a pass is added to the pass.
    """

    def __init__(self, fleet, name, engine, step_s, token_s, borrowing, lending):
        self.name, self.engine, self.step_s, self.token_s = name, engine, step_s, token_s
        self.free_tokens, self.neighbour = 0, None
        self.now, self.frozen = 0.0, False
        self._fleet = fleet
        self.plans = []  # every pass that it ran
        self.target_port, self.drafter_port = (
            _Port(fleet, self, "target"),
            _Port(fleet, self, "drafter"),
        )
        self.worker = Worker(
            engine, borrowing, lending, self.target_port, self.drafter_port, lambda: self.now
        )
        self.run_plan, engine.step = engine.step, self._step

    @property
    def status(self):
        return self.worker.status(Address("", None, ""))

    def submit(self, *requests):
        for request in requests:
            self.worker.obey(Submit(request))

    def _step(self, plan):
        self.plans.append(plan)
        tokens = sum(len(row.tokens) + len(row.draft) for row in plan)
        self.now += self.step_s + self.token_s * max(0, tokens - self.free_tokens)
        while (neighbour := self.neighbour) and neighbour.now < self.now:
            started, steps = neighbour.now, len(neighbour.plans)
            self._fleet._turn(neighbour, idle_until=self.now)
            if len(neighbour.plans) > steps:
                self.now += neighbour.now - started
        return self.run_plan(plan)


class MemoryFleet:
    def __init__(self, faults=None):
        self.nodes, self.leases = {}, {}
        self.outputs = defaultdict(list)  # by request id
        self.output_times = defaultdict(list)
        self.sent = []  # (lease id, message), before any fault
        self.faults = faults or Faults()
        self._random = random.Random(self.faults.seed)
        self._granted = 0

    def add(self, name, engine, step_s=0.1, token_s=0.0, lending=None, **borrowing):
        settings = Borrowing(**{"policy": Policy.HYBRID} | borrowing), lending or Lending()
        self.nodes[name] = Node(self, name, engine, step_s, token_s, *settings)
        return self.nodes[name]

    def pair(self, *pairs):
        """Makes these (target, drafter) nodes the only pairings."""
        held = {(lease.target, lease.drafter): lease for lease in self.leases.values()}
        leases = [held.get((t.name, d.name)) or self._grant(t, d) for t, d in pairs]
        self.leases = {lease.id: lease for lease in leases}
        for node in self.nodes.values():
            borrow = tuple(lease for lease in leases if lease.target == node.name)
            lend = tuple(lease for lease in leases if lease.drafter == node.name)
            node.worker.obey(Assign(node.worker.target.controller.policy, borrow, lend))

    def run(self, until=None):
        """Runs until `until()` holds, or else until every request has finished."""
        until = until or (lambda: not any(node.engine.generations for node in self.nodes.values()))
        for _ in range(200_000):
            if until():
                return
            awake = [node for node in self.nodes.values() if not node.frozen]
            node = min(awake, key=lambda node: node.now)
            others = [other.now for other in awake if other.worker.has_work and other is not node]
            self._turn(node, idle_until=min(others, default=node.now + 0.05))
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

    def _grant(self, target, drafter):
        self._granted += 1
        window = drafter.engine.limits.max_model_len
        ends = f"lease{self._granted}", target.name, drafter.name
        return Lease(*ends, "ipc", "", "", window, "", shares_cores=target.neighbour is drafter)

    def _turn(self, node, idle_until):
        started = node.now
        for output in node.worker.turn():
            self.outputs[output.id].append(output)
            self.output_times[output.id].append(node.now)
        if node.now == started:
            next_arrival = min((at for at, _, _ in node.drafter_port.inbox), default=idle_until)
            node.now = max(min(idle_until, next_arrival), started + _TICK_S)

    def _wait(self, port, timeout_s):
        """Runs a waiting target's drafters until a frame reaches it or its time is up."""
        node, end = port.node, port.node.now + timeout_s
        drafters = [self.nodes[lease.drafter] for lease in port.leases.values()]
        while True:
            wake = max(node.now, min([end, *(at for at, _, _ in port.inbox)]))
            behind = [drafter for drafter in drafters if not drafter.frozen and drafter.now < wake]
            if not behind:
                node.now = wake
                return
            self._turn(min(behind, key=lambda drafter: drafter.now), idle_until=wake)

    def _carry(self, sender, lease_id, message):
        self.sent.append((lease_id, message))
        if (lease := self.leases.get(lease_id)) is None:
            return
        to_drafter = sender.end == "target"
        port = (
            self.nodes[lease.drafter].drafter_port
            if to_drafter
            else self.nodes[lease.target].target_port
        )
        chance, faults = self._random.random, self.faults
        for _ in range((chance() >= faults.loss) * (1 + (chance() < faults.duplication))):
            frame = bytearray(encode(message))
            if chance() < faults.corruption:
                frame[self._random.randrange(len(frame))] ^= 1 << self._random.randrange(8)
            delay_s = chance() * faults.max_delay_s if chance() < faults.delay else 0
            port.inbox.append((sender.node.now + delay_s, lease_id, bytes(frame)))


class _Port:
    def __init__(self, fleet, node, end):
        self.node, self.end, self.leases, self.inbox = node, end, {}, []
        self._fleet = fleet

    def set_leases(self, leases):
        self.leases = {lease.id: lease for lease in leases}

    def send(self, lease_id, message):
        self._fleet._carry(self, lease_id, message)

    def receive(self, timeout_s=0):
        if self.end == "target":
            self._fleet._wait(self, timeout_s)
        due = sorted((item for item in self.inbox if item[0] <= self.node.now), key=lambda i: i[0])
        self.inbox = [item for item in self.inbox if item[0] > self.node.now]
        messages = []
        for _, lease_id, frame in due:
            try:
                messages += [(lease_id, decode(frame))] * (lease_id in self.leases)
            except FrameError:
                continue
        return messages


def paired(
    target_engine, drafter_engine, *, draft_step_s=0.01, faults=None, lending=None, **borrowing
):
    """The usual pair: returns the fleet, its target and its drafter."""
    fleet = MemoryFleet(faults)
    target = fleet.add("target", target_engine, **borrowing)
    drafter = fleet.add("drafter", drafter_engine, draft_step_s, lending=lending)
    fleet.pair((target, drafter))
    return fleet, target, drafter


def plain(engine, request):
    """A request's whole answer, alone and with no drafter."""
    fleet = MemoryFleet()
    fleet.add("plain", engine, policy=Policy.OFF).submit(request)
    fleet.run()
    engine.step = fleet.nodes["plain"].run_plan
    return fleet.answer(request.id)
