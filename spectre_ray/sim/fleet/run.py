"""Plays arrivals against a fleet, and keeps the record that `spectre bench` would."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import NamedTuple

import simpy
from msgspec.structs import replace

from spectre_ray.bench.traffic import result
from spectre_ray.bench.traffic.result import Pairings, Request, Run, Settings
from spectre_ray.bench.traffic.schedule import Arrival, duration_of
from spectre_ray.emulation.costs import CostError
from spectre_ray.router.placement import place
from spectre_ray.router.scaling import Demand, Patience, Pool, demands
from spectre_ray.router.snapshot import Experience, Pair, Snapshot
from spectre_ray.sim.fleet.lending import settle
from spectre_ray.sim.fleet.model import Model
from spectre_ray.sim.fleet.paces import Paces
from spectre_ray.sim.fleet.replica import Burden, Replica
from spectre_ray.sim.fleet.service import Service

DEDICATED = "drafter of {}"
_NO_DEMAND = Demand()
_LONGEST_DRAIN_HOURS = 6


class Cluster(NamedTuple):
    """What a fleet has beside its models."""

    gpus: float = math.inf  # a replica that finds none free waits, and is not charged meanwhile
    gpu_prices: Mapping[str, float] = {}
    placement: str = "default"


def simulate(
    models: Collection[Model],
    arrivals: Sequence[Arrival],
    settings: Settings,
    paces: Paces,
    period_s: float = 1.0,
    dedicated: Mapping[str, Model] | None = None,
    cluster: Cluster = Cluster(),
) -> Run:
    """With `dedicated`, nothing is lent: each replica of a model there has a drafter of its own.

    `paces` keeps its rehearsals, so that another run of the same models is quicker.
    """
    fleet = _Fleet(models, paces, period_s, dedicated)
    duration_s = duration_of(settings.traffic, arrivals)
    fleet.env.process(fleet.offer(arrivals))
    fleet.env.run(fleet.env.process(fleet.steer(len(arrivals), duration_s)))
    requests = sorted(fleet.requests, key=lambda request: request.at_s)
    return Run(
        settings=replace(settings, simulated=True),
        duration_s=duration_s,
        elapsed_s=max(duration_s, *(request.at_s + request.latency_s for request in requests)),
        requests=requests,
        snapshots=fleet.snapshots,
    )


class _Fleet:
    def __init__(
        self,
        models: Collection[Model],
        paces: Paces,
        period_s: float,
        dedicated: Mapping[str, Model] | None,
    ) -> None:
        self.env = env = simpy.Environment()
        self.requests: list[Request] = []
        self.snapshots: list[result.Snapshot] = []
        self._services = {
            model.name: Service(env, model, paces, period_s, self.requests.append)
            for model in models
        }
        self._paces, self._period_s, self._dedicated = paces, period_s, dedicated
        self._lends = dedicated is None and any(model.speculates for model in models)
        self._pools = {
            model.name: Pool(model.profile, model.replicas.max)
            for model in models
            if not isinstance(model.replicas, int) and model.replicas.policy == "lending"
        }
        self._pairings: Collection[Pair] = ()
        self._own_drafters: dict[Replica, Replica] = {}
        self._experience: dict[Pair, Experience] = {}
        self._patience = Patience()

    def offer(self, arrivals: Sequence[Arrival]) -> Generator[simpy.Event, None, None]:
        for arrival in arrivals:
            yield self.env.timeout(max(0.0, arrival.at_s - self.env.now))
            self._services[arrival.model].route(arrival)

    def steer(self, requests: int, duration_s: float) -> Generator[simpy.Event, None, None]:
        while len(self.requests) < requests or self.env.now < duration_s:
            self._decide()
            if self.env.now >= duration_s:
                self._check_drains_in(duration_s + _LONGEST_DRAIN_HOURS * 3600 - self.env.now)
            yield self.env.timeout(self._period_s)

    def _check_drains_in(self, left_s: float) -> None:
        """Every period costs a decision, so slow enough passes would keep a run going for days."""
        for name, service in self._services.items():
            batches = (replica.batch for replica in (*service.running, *service.stopping))
            if any(batch.requests and batch.next_event_s() > left_s for batch in batches):
                raise CostError(
                    f"{name} would still be answering {_LONGEST_DRAIN_HOURS} hours after the "
                    "traffic ends; check its costs, or shorten its answers or its queue"
                )

    def _decide(self) -> None:
        services = self._services.values()
        running = {r.profile.id: r for service in services for r in service.running}
        everyone = [*running.values(), *(r for service in services for r in service.stopping)]
        for replica in everyone:
            replica.catch_up()
        loads = {id_: replica.measure() for id_, replica in running.items()}

        found: Mapping[str, Demand] = {}
        drafters_of: defaultdict[Replica, list[Replica]] = defaultdict(list)
        if self._lends:
            profiles = {id_: replica.profile for id_, replica in running.items()}
            snapshot = Snapshot(profiles, loads, experience=self._experience)
            self._pairings = place(snapshot, self._pairings).pairings
            pools = self._patience.hopeful(self._pools, self.env.now)
            found = demands(snapshot, self._pairings, pools) if pools else {}
            found = self._patience.limit(found, self.env.now)
            for target, drafter in self._pairings:
                drafters_of[running[target]].append(running[drafter])
        elif self._dedicated:
            drafters_of.update(self._dedicate(everyone, self._dedicated))

        for replica in everyone:
            replica.supply, replica.burden, replica.is_lent = None, Burden(), False
        self._experience |= settle(drafters_of, self._paces.host, self._period_s)
        for replica in everyone:
            replica.batch.admitted.clear()
            if replica.batch.requests:
                replica.replan()
        for name, service in self._services.items():
            service.scale(found.get(name, _NO_DEMAND))
        self._record(drafters_of)

    def _dedicate(
        self, replicas: Sequence[Replica], models: Mapping[str, Model]
    ) -> dict[Replica, list[Replica]]:
        self._own_drafters = {
            target: self._own_drafters.get(target)
            or Replica(self.env, model, "", self._paces, self.requests.append)
            for target in replicas
            if (model := models.get(target.model.name))
        }
        return {target: [drafter] for target, drafter in self._own_drafters.items()}

    def _record(self, drafters_of: Mapping[Replica, Sequence[Replica]]) -> None:
        models = {name: service.replicas for name, service in self._services.items()}
        for name, drafter in (self._dedicated or {}).items():  # they start and stop together
            models[DEDICATED.format(name)] = replace(models[name], gpus=drafter.gpus)
        pairs = Counter(
            (name := target.model.name, d.model.name if self._lends else DEDICATED.format(name))
            for target, drafters in drafters_of.items()
            for d in drafters
        )
        pairings = [Pairings(*pair, count) for pair, count in sorted(pairs.items())]
        last = self.snapshots[-1] if self.snapshots else None
        if last and last.models == models:
            if last.pairings == pairings:
                return
            models = last.models or models  # one copy, however long a large fleet stays as it is
        self.snapshots.append(result.Snapshot(self.env.now, models, pairings))
