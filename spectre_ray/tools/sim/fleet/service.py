"""One model's replicas: starts and drains them, and routes its requests."""

from collections.abc import Callable
from itertools import count

import simpy

from spectre_ray.config.schema import GatewayConfig
from spectre_ray.router.requests import Candidate, rank
from spectre_ray.router.scaling import Demand, Pool
from spectre_ray.tools.bench.traffic.result import Outcome, Replicas, Request
from spectre_ray.tools.bench.traffic.schedule import Arrival
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.replica import Replica
from spectre_ray.tools.sim.fleet.scaler import Scaler


class Service:
    def __init__(
        self,
        env: simpy.Environment,
        model: Model,
        paces: Paces,
        period_s: float,
        finish: Callable[[Request], None],
    ) -> None:
        self.model = model
        self.running: list[Replica] = []
        self.stopping: list[Replica] = []
        self.lacks_gpus = False
        self._starting: list[simpy.Event] = []
        self._queue: list[Arrival] = []  # while no replica runs
        self._env, self._paces, self._finish = env, paces, finish
        self._patience_s = model.start_s + GatewayConfig().resume_timeout_s
        self._numbers, self._prefixes = count(), count()
        self._scaler: Scaler | None = None
        if isinstance(initial := model.replicas, int):
            self._launch(initial)
        else:
            self._scaler = Scaler(initial, model.costs.on_gpu, period_s)
            self._launch(self._scaler.count)

    @property
    def replicas(self) -> Replicas:
        return Replicas(
            running=len(self.running),
            starting=len(self._starting),
            stopping=len(self.stopping),
            gpus=self.model.gpus,
        )

    @property
    def pool(self) -> Pool | None:
        if isinstance(keys := self.model.replicas, int):
            return None
        bounds = keys.max, keys.min, keys.target_requests, keys.policy
        count = self._scaler.count if self._scaler else 0
        return Pool(self.model.profile, *bounds, count, keys.down_delay_s)

    @property
    def gpus(self) -> float:
        return self.replicas.total * self.model.gpus

    def route(self, arrival: Arrival) -> None:
        model = self.model
        if arrival.prompt_tokens + arrival.answer_tokens > model.profile.window:
            self._fail(arrival, Outcome.ERROR, f"longer than {model.profile.window} tokens")
        elif not self.running:
            self._queue.append(arrival)
        else:
            replica = self._best()
            if replica.batch.requests < model.capacity:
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

    def _best(self) -> Replica:
        if len(self.running) == 1:
            return self.running[0]
        by_id = {replica.profile.id: replica for replica in self.running}
        candidates = [
            Candidate(id_, r.batch.requests, r.is_lent, capacity=self.model.capacity)
            for id_, r in by_id.items()
        ]
        prefix = next(self._prefixes).to_bytes(8)  # no two prompts begin alike
        return by_id[rank(candidates, prefix)[0].id]

    def _launch(self, replicas: int) -> None:
        for _ in range(replicas):
            id_ = f"{self.model.name}#{next(self._numbers)}"
            self.running.append(Replica(self._env, self.model, id_, self._paces, self._finish))

    def _on_start(self, event: simpy.Event) -> None:
        if event in self._starting:
            self._starting.remove(event)
            self._launch(1)
            queue, self._queue = self._queue, []
            for arrival in queue:
                self.route(arrival)

    def _fail(self, arrival: Arrival, outcome: Outcome, error: str | None) -> None:
        self._finish(
            Request(
                at_s=arrival.at_s,
                model=arrival.model,
                outcome=outcome,
                prompt_tokens=arrival.prompt_tokens,
                answer_tokens=0,
                latency_s=self._env.now - arrival.at_s,
                error=error,
            )
        )
