"""One model's replicas, as Serve would run them: starts, scales and drains them, and routes."""

from collections import deque
from itertools import count

import simpy

from spectre_ray.config.schema import GatewayConfig, ScalingConfig
from spectre_ray.router.reports import usual_requests
from spectre_ray.router.requests import Candidate, rank
from spectre_ray.router.scaling import LOOK_BACK_S, Demand, Pool, wanted_replicas
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.fleet.replica import FleetEnvironment, SimulatedReplica
from spectre_ray.tools.traffic.record import Outcome, ReplicaCounts, RequestRecord
from spectre_ray.tools.traffic.schedule import Arrival


def initial_replicas(keys: int | ScalingConfig) -> int:
    if isinstance(keys, int):
        return keys
    return keys.min if keys.initial is None else keys.initial


class SimulatedDeployment:
    def __init__(self, env: FleetEnvironment, model: ModelSpec) -> None:
        self._env, self.model = env, model
        self.running: list[SimulatedReplica] = []
        self.stopping: list[SimulatedReplica] = []
        self.lacks_gpus = False
        self._starting: list[simpy.Event] = []
        self._queue: list[Arrival] = []  # while no replica runs
        self._capacity = model.limits.max_running_requests + model.max_queued_requests
        self._patience_s = model.start_s + GatewayConfig().resume_timeout_s
        self._numbers, self._prefixes = count(), count()
        keys, on_gpu = model.replicas, model.costs.on_gpu
        self._scaler = None if isinstance(keys, int) else _Scaler(keys, on_gpu, env.period_s)
        for _ in range(initial_replicas(keys)):
            self._launch()

    @property
    def replicas(self) -> ReplicaCounts:
        return ReplicaCounts(
            running=len(self.running),
            starting=len(self._starting),
            stopping=len(self.stopping),
            gpus=self.model.gpus,
        )

    @property
    def pool(self) -> Pool | None:
        if not (scaler := self._scaler):
            return None
        keys = scaler.keys
        bounds = keys.max, keys.min, keys.target_requests, keys.policy
        return Pool(self.model.profile, *bounds, scaler.count, keys.down_delay_s)

    def route(self, arrival: Arrival) -> None:
        if arrival.prompt_tokens + arrival.answer_tokens > (window := self.model.profile.window):
            self._fail(arrival, Outcome.ERROR, f"longer than {window} tokens")
        elif not self.running:
            self._queue.append(arrival)
        elif (replica := self._best()).batch.requests < self._capacity:
            replica.submit(arrival)
        else:
            self._fail(arrival, Outcome.REFUSED, None)

    def scale(self, demand: Demand, free_gpus: float) -> float:
        """After its replicas have been measured. Returns the GPUs that it has taken."""
        self.stopping = [replica for replica in self.stopping if replica.batch.requests]
        if not self._scaler:
            return 0.0
        requests = len(self._queue) + sum(replica.mean_requests for replica in self.running)
        wanted, taken = self._scaler.decide(requests, len(self.running), demand, self._env.now), 0.0
        while len(self.running) + len(self._starting) < wanted:
            if taken + self.model.gpus > free_gpus + 1e-6:
                break
            taken += self.model.gpus
            self._starting.append(started := self._env.timeout(self.model.start_s))
            started.callbacks.append(self._on_start)
        self.lacks_gpus = len(self.running) + len(self._starting) < wanted
        while len(self.running) + len(self._starting) > wanted:
            if self._starting:
                self._starting.pop()
            else:  # a policy sets only the count, so the newest goes whatever it is doing
                self.stopping.append(self.running.pop())
        while self._queue and self._env.now > self._queue[0].at_s + self._patience_s:
            self._fail(self._queue.pop(0), Outcome.ERROR, "the cluster had no GPU for a replica")
        return taken

    def _best(self) -> SimulatedReplica:
        if len(self.running) == 1:
            return self.running[0]
        by_id = {replica.profile.id: replica for replica in self.running}
        candidates = [
            Candidate(id_, r.batch.requests, r.is_lent, capacity=self._capacity)
            for id_, r in by_id.items()
        ]
        prefix = next(self._prefixes).to_bytes(8)  # no two prompts begin alike
        return by_id[rank(candidates, prefix)[0].id]

    def _launch(self) -> None:
        id_ = f"{self.model.name}#{next(self._numbers)}"
        self.running.append(SimulatedReplica(self._env, self.model, id_))

    def _on_start(self, event: simpy.Event) -> None:
        if event in self._starting:
            self._starting.remove(event)
            self._launch()
            queue, self._queue = self._queue, []
            for arrival in queue:
                self.route(arrival)

    def _fail(self, arrival: Arrival, outcome: Outcome, error: str | None) -> None:
        self._env.finished.append(RequestRecord.of(arrival, outcome, self._env.now, error=error))


class _Scaler:
    """What Serve puts around a scaling policy: a look-back, bounds and delays."""

    def __init__(self, keys: ScalingConfig, on_gpu: bool, period_s: float) -> None:
        self.keys, self.count = keys, initial_replicas(keys)
        self._target_requests = keys.target_requests or usual_requests(on_gpu)
        self._requests: deque[float] = deque(maxlen=max(1, round(LOOK_BACK_S / period_s)))
        self._direction, self._since = 0, 0.0

    def decide(self, requests: float, running: int, demand: Demand, now: float) -> int:
        """`requests` were in flight, on average, since the last call."""
        keys = self.keys
        self._requests.append(requests)
        mean = sum(self._requests) / len(self._requests)
        wanted = wanted_replicas(mean, self.count, self._target_requests, demand, keys.policy)
        if requests and not running:  # Serve asks no policy
            wanted = max(1, self.count)
        floor = max(keys.min, self.count > 1)  # the last replica goes after a delay of its own
        wanted = min(max(wanted, floor), keys.max)

        direction = (wanted > self.count) - (wanted < self.count)
        if direction != self._direction:
            self._direction, self._since = direction, now
        delay_s = keys.down_delay_s if direction < 0 else keys.up_delay_s * bool(running)
        if now >= self._since + delay_s:
            self.count, self._direction = wanted, 0
        return self.count
