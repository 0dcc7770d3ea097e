"""Real workers on simulated time, joined by a network in memory.

Each worker has its own clock, as if it had its own device. Whoever is furthest behind goes next,
and a target that waits for drafts lets its drafters run meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message
from spectre_ray.emulation.runners import PacedRunner
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.request import Output, Request
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.worker.commands import Assign, Submit
from spectre_ray.worker.worker import Worker

_TICK_S = 1e-4
_IDLE_S = 0.05


class Node:
    """A worker whose passes take `pass_s`, and then `host_s` that its controller does not see.

    A `neighbour` is a drafter on the same cores: what it runs during a pass is added to the pass.
    """

    def __init__(
        self,
        network: "Network",
        name: str,
        engine: Engine,
        pass_s: Callable[[Plan], float],
        borrowing: Borrowing,
        lending: Lending,
        host_s: Callable[[Plan], float] = lambda plan: 0.0,
        is_async: bool = False,
    ) -> None:
        self.name, self.engine = name, engine
        self.now, self.frozen, self.passes = 0.0, False, 0
        self.neighbour: Node | None = None
        self.target_port, self.drafter_port = (
            _Port(network, self, True),
            _Port(network, self, False),
        )
        ports = self.target_port, self.drafter_port
        self.worker = Worker(engine, borrowing, lending, *ports, lambda: self.now, self._emit)
        self.runner = PacedRunner(
            engine.runner, self._price, lambda: self.now, self._pass, is_async, builds_batch=False
        )
        engine.runner = self.runner
        self._network, self._pass_s, self._host_s = network, pass_s, host_s
        self._owed_s = 0.0
        network.nodes[name] = self

    def submit(self, *requests: Request) -> None:
        for request in requests:
            self.worker.obey(Submit(request))

    def turn(self, idle_until: float) -> None:
        started, requests = self.now, len(self.engine.generations)
        self.worker.turn()
        self.now, self._owed_s = self.now + self._owed_s, 0.0
        if self.now == started and len(self.engine.generations) == requests:
            arrival = min((each.at for each in self.drafter_port.inbox), default=idle_until)
            self.now = max(min(idle_until, arrival), started + _TICK_S)

    def _emit(self, outputs: list[Output]) -> None:
        # During a pass, they are the last turn's, whose host time is paid.
        at = self.now if self.runner.is_async else self.now + self._owed_s
        for output in outputs:
            self._network.outputs[output.id].append(output)
            self._network.output_times[output.id].append(at)

    def _price(self, plan: Plan) -> float:
        self.passes += 1
        self._owed_s += self._host_s(plan)
        return self._pass_s(plan)

    def _pass(self, seconds: float) -> None:
        self.now += seconds
        while (neighbour := self.neighbour) and neighbour.now < self.now:
            started, passes = neighbour.now, neighbour.passes
            neighbour.turn(idle_until=self.now)
            if neighbour.passes > passes:
                self.now += neighbour.now - started


class Network:
    def __init__(self, latency_s: float = 0.0) -> None:
        self.nodes: dict[str, Node] = {}
        self.leases: dict[str, Lease] = {}
        self.outputs: defaultdict[str, list[Output]] = defaultdict(list)  # by request id
        self.output_times: defaultdict[str, list[float]] = defaultdict(list)
        self._latency_s = latency_s
        self._granted = 0

    def pair(self, *pairs: tuple[Node, Node], through_text: Container[Node] = ()) -> None:
        """Makes these (target, drafter) nodes the only pairings. Some drafters may translate."""
        held = {(lease.target, lease.drafter): lease for lease in self.leases.values()}
        leases = [
            held.get((t.name, d.name)) or self._grant(t, d, d in through_text) for t, d in pairs
        ]
        self.leases = {lease.id: lease for lease in leases}
        for node in self.nodes.values():
            borrow = tuple(lease for lease in leases if lease.target == node.name)
            lend = tuple(lease for lease in leases if lease.drafter == node.name)
            node.worker.obey(Assign(node.worker.target.controller.policy, borrow, lend))

    def advance(self) -> None:
        """Gives one turn to whoever is furthest behind."""
        awake = [node for node in self.nodes.values() if not node.frozen]
        node = min(awake, key=lambda node: node.now)
        others = [other.now for other in awake if other.worker.has_work and other is not node]
        node.turn(idle_until=min(others, default=node.now + _IDLE_S))

    def send(self, sender: "_Port", lease_id: str, message: Message) -> None:
        if lease := self.leases.get(lease_id):
            target, drafter = self.nodes[lease.target], self.nodes[lease.drafter]
            port = drafter.drafter_port if sender.is_target else target.target_port
            for delay_s, copy in self._carry(message):
                port.inbox.append(_Frame(sender.node.now + delay_s, lease_id, copy))

    def _carry(self, message: Message) -> Iterable[tuple[float, Message]]:
        """What arrives of a message, and after how long."""
        return [(self._latency_s, message)]

    def _grant(self, target: Node, drafter: Node, through_text: bool) -> Lease:
        self._granted += 1
        window = drafter.engine.limits.max_model_len
        ends = f"lease{self._granted}", target.name, drafter.name
        return Lease(*ends, "ipc", "", "", window, "", target.neighbour is drafter, through_text)


class _Frame(NamedTuple):
    at: float
    lease_id: str
    message: Message


class _Port:
    def __init__(self, network: Network, node: Node, is_target: bool) -> None:
        self.node, self.is_target = node, is_target
        self.leases: dict[str, Lease] = {}
        self.inbox: list[_Frame] = []
        self._network = network

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self.leases = {lease.id: lease for lease in leases}

    def send(self, lease_id: str, message: Message) -> None:
        self._network.send(self, lease_id, message)

    def receive(self, timeout_s: float = 0) -> list[tuple[str, Message]]:
        if self.is_target:
            self._wait(self.node.now + timeout_s)
        now = self.node.now
        due = sorted((each for each in self.inbox if each.at <= now), key=lambda each: each.at)
        self.inbox = [each for each in self.inbox if each.at > now]
        return [(each.lease_id, each.message) for each in due if each.lease_id in self.leases]

    def _wait(self, end: float) -> None:
        """Runs a waiting target's drafters until a frame reaches it or its time is up."""
        drafters = [self._network.nodes[lease.drafter] for lease in self.leases.values()]
        while True:
            wake = max(self.node.now, min([end, *(each.at for each in self.inbox)]))
            behind = [drafter for drafter in drafters if not drafter.frozen and drafter.now < wake]
            if not behind:
                self.node.now = wake
                return
            min(behind, key=lambda drafter: drafter.now).turn(idle_until=wake)
