"""Plays arrivals against a fleet, and keeps the record that `spectre bench` would."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Mapping, Sequence

import simpy
from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.emulation.costs import CostError
from spectre_ray.router.custom import OwnPolicies
from spectre_ray.router.journal import Journal
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.sandbox import PolicyError
from spectre_ray.router.scaling import Demand, Pool
from spectre_ray.router.snapshot import Snapshot, expected_length
from spectre_ray.router.steering import Steering
from spectre_ray.tools.sim.fleet.deployment import SimulatedDeployment
from spectre_ray.tools.sim.fleet.lending import settle
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.replica import DraftLoad, SimulatedReplica
from spectre_ray.tools.sim.specs import ClusterSpec, ModelSpec
from spectre_ray.tools.traffic.record import (
    SPECTRE_VERSION,
    DecisionRecord,
    FleetState,
    PairingCount,
    RequestRecord,
    RunSettings,
    TrafficRun,
)
from spectre_ray.tools.traffic.schedule import Arrival, duration_of

_DEDICATED = "drafter of {}"
_NO_DEMAND = Demand()
_LONGEST_DRAIN_HOURS = 6


def simulate_fleet(
    models: Collection[ModelSpec],
    arrivals: Sequence[Arrival],
    settings: RunSettings,
    paces: Paces,
    period_s: float = 1.0,
    dedicated: Mapping[str, ModelSpec] | None = None,
    cluster: ClusterSpec | None = None,
) -> TrafficRun:
    """With `dedicated`, nothing is lent: each replica of a model there has a drafter of its own.

    `paces` keeps its rehearsals, so that another run of the same models is quicker.
    """
    fleet = _Fleet(models, paces, period_s, dedicated, cluster or ClusterSpec())
    duration_s = duration_of(settings.traffic, arrivals)
    fleet.env.process(fleet.offer(arrivals))
    try:
        fleet.load_own_policies()
        fleet.env.run(fleet.env.process(fleet.steer(len(arrivals), duration_s)))
    finally:
        fleet.steering.own.close()
    decisions = fleet.steering.journal.decisions
    requests = sorted(fleet.requests, key=lambda request: request.at_s)
    return TrafficRun(
        spectre_version=SPECTRE_VERSION,
        settings=replace(settings, simulated=True),
        duration_s=duration_s,
        elapsed_s=max(duration_s, *(request.at_s + request.latency_s for request in requests)),
        requests=requests,
        snapshots=fleet.snapshots,
        decisions=[DecisionRecord(d.at, d.kind, d.subject, d.reason) for d in decisions],
    )


def load_policies(own: OwnPolicies, functions: Collection[str]) -> None:
    for function in sorted(functions):
        try:
            own.load(function)
        except PolicyError as error:
            raise ConfigError(
                f"the policy {function} cannot be imported from the current folder or "
                f"PYTHONPATH: {error}"
            ) from None


class _Fleet:
    def __init__(
        self,
        models: Collection[ModelSpec],
        paces: Paces,
        period_s: float,
        dedicated: Mapping[str, ModelSpec] | None,
        cluster: ClusterSpec,
    ) -> None:
        self.env = env = simpy.Environment()
        self.requests: list[RequestRecord] = []
        self.snapshots: list[FleetState] = []
        self._deployments = {
            model.name: SimulatedDeployment(env, model, paces, period_s, self.requests.append)
            for model in models
        }
        self._paces, self._period_s, self._dedicated = paces, period_s, dedicated
        self._lends = dedicated is None and any(model.speculates for model in models)
        self._cluster, self._own_drafters = cluster, dict[SimulatedReplica, SimulatedReplica]()
        self.steering = Steering(Journal(most=None), cluster.placement)
        if (gpus := self._gpus()) > cluster.gpus + 1e-6:
            raise ConfigError(f"the fleet starts with {gpus:g} GPUs, and has only {cluster.gpus:g}")

    def load_own_policies(self) -> None:
        own, policies = self.steering.own, {p.policy for p in self._pools().values() if p.is_custom}
        load_policies(own, policies | ({own.placement} if own.placement else set()))

    def offer(self, arrivals: Sequence[Arrival]) -> Generator[simpy.Event, None, None]:
        for arrival in arrivals:
            yield self.env.timeout(max(0.0, arrival.at_s - self.env.now))
            self._deployments[arrival.model].route(arrival)

    def steer(self, requests: int, duration_s: float) -> Generator[simpy.Event, None, None]:
        while len(self.requests) < requests or self.env.now < duration_s:
            self._decide()
            if self.env.now >= duration_s:
                self._check_drains_in(duration_s + _LONGEST_DRAIN_HOURS * 3600 - self.env.now)
            yield self.env.timeout(self._period_s)

    def _check_drains_in(self, left_s: float) -> None:
        """Every period costs a decision, so slow enough passes would keep a run going for days."""
        for name, deployment in self._deployments.items():
            batches = (replica.batch for replica in (*deployment.running, *deployment.stopping))
            if any(batch.requests and batch.next_event_s() > left_s for batch in batches):
                raise CostError(
                    f"{name} would still be answering {_LONGEST_DRAIN_HOURS} hours after the "
                    "traffic ends; check its costs, or shorten its answers or its queue"
                )

    def _decide(self) -> None:
        deployments = self._deployments.values()
        everyone = {r.profile.id: r for s in deployments for r in (*s.running, *s.stopping)}
        for replica in everyone.values():
            replica.catch_up()
        steering, now, pools = self.steering, self.env.now, self._pools()
        snapshot = Snapshot(
            profiles={id_: replica.profile for id_, replica in everyone.items()},
            loads={id_: replica.measure() for id_, replica in everyone.items()},
            experience=steering.experience(now),
            draining={
                replica.profile.id for deployment in deployments for replica in deployment.stopping
            },
            gpu_prices=self._cluster.gpu_prices,
        )
        held = steering.placement.pairings
        steering.follow(steering.own.consult(snapshot, held, pools, steering.demands, now), now)

        drafters_of: defaultdict[SimulatedReplica, list[SimulatedReplica]] = defaultdict(list)
        if self._lends:
            steering.place(snapshot, held, now)
            for target, drafter in steering.placement.pairings:
                drafters_of[everyone[target]].append(everyone[drafter])
        else:
            drafters_of.update(self._dedicate(everyone.values(), self._dedicated or {}))
            snapshot = dataclasses.replace(snapshot, overrides=Overrides(paused=True))
        self._lend(everyone.values(), drafters_of)

        found = steering.scale(snapshot, pools, now) if pools else {}
        free_gpus = self._cluster.gpus - self._gpus() if self._cluster.gpus < math.inf else math.inf
        for name, deployment in self._deployments.items():
            lacked_gpus = deployment.lacks_gpus
            free_gpus -= deployment.scale(found.get(name, _NO_DEMAND), free_gpus)
            if deployment.lacks_gpus and not lacked_gpus:
                reason = f"too few of the cluster's {self._cluster.gpus:g} are free"
                steering.journal.note(now, "waiting", f"{name} waits for a GPU", reason)
        self._record(drafters_of)

    def _lend(
        self,
        everyone: Collection[SimulatedReplica],
        drafters_of: Mapping[SimulatedReplica, Sequence[SimulatedReplica]],
    ) -> None:
        for replica in everyone:
            replica.supply, replica.draft_load, replica.is_lent = None, DraftLoad(), False
        step_costs = settle(drafters_of, self._paces.host, self._period_s)
        for (target, drafter), cost in step_costs.items():
            length = expected_length(drafter.model.acceptance, target.profile.borrowing.gamma)
            ends = (target.profile, target.load), (drafter.profile, drafter.load)
            self.steering.learn(*ends, length, cost, self.env.now)
        for replica in everyone:
            replica.batch.admitted.clear()
            if replica.batch.requests:
                replica.replan()

    def _pools(self) -> dict[str, Pool]:
        return {name: pool for name, each in self._deployments.items() if (pool := each.pool)}

    def _gpus(self) -> float:
        return sum(deployment.gpus for deployment in self._deployments.values())

    def _dedicate(
        self, replicas: Collection[SimulatedReplica], models: Mapping[str, ModelSpec]
    ) -> dict[SimulatedReplica, list[SimulatedReplica]]:
        self._own_drafters = {
            target: self._own_drafters.get(target)
            or SimulatedReplica(self.env, model, "", self._paces, self.requests.append)
            for target in replicas
            if (model := models.get(target.model.name))
        }
        return {target: [drafter] for target, drafter in self._own_drafters.items()}

    def _record(self, drafters_of: Mapping[SimulatedReplica, Sequence[SimulatedReplica]]) -> None:
        models = {name: deployment.replicas for name, deployment in self._deployments.items()}
        for name, drafter in (self._dedicated or {}).items():  # they start and stop together
            models[_DEDICATED.format(name)] = replace(models[name], gpus=drafter.gpus)
        pairs = Counter(
            (name := target.model.name, d.model.name if self._lends else _DEDICATED.format(name))
            for target, drafters in drafters_of.items()
            for d in drafters
        )
        pairings = [PairingCount(*pair, count) for pair, count in sorted(pairs.items())]
        last = self.snapshots[-1] if self.snapshots else None
        if last and last.models == models:
            if last.pairings == pairings:
                return
            models = last.models or models  # one copy, however long a large fleet stays as it is
        self.snapshots.append(FleetState(self.env.now, models, pairings))
