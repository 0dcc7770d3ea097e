"""Plays arrivals against a fleet, and keeps the record that `spectre bench` would."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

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
from spectre_ray.tools.sim.fleet.lending import Pairings, settle
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.replica import FleetEnvironment, SimulatedReplica
from spectre_ray.tools.traffic.record import (
    SPECTRE_VERSION,
    DecisionRecord,
    FleetState,
    PairingCount,
    RunSettings,
    TrafficRun,
)
from spectre_ray.tools.traffic.schedule import Arrival, duration_of

_DEDICATED = "drafter of {}"
_NO_DEMAND = Demand()
_LONGEST_DRAIN_HOURS = 6


class FleetSpec(NamedTuple):
    """One arm of a scenario, or one setting of a study."""

    models: Collection[ModelSpec]  # if one has its own drafter, nothing is lent
    paces: Paces  # which keeps its rehearsals, so that another run of the same models is quicker
    period_s: float = 1.0  # between the router's decisions
    gpus: float = math.inf  # a replica that finds none free waits, and is not charged meanwhile
    gpu_prices: Mapping[str, float] = {}
    placement: str = "default"


def simulate_fleet(spec: FleetSpec, settings: RunSettings, arrivals: list[Arrival]) -> TrafficRun:
    fleet, duration_s = _Fleet(spec), duration_of(settings.traffic, arrivals)
    with closing(fleet.steering.own) as own:
        load_policies(own, spec)
        fleet.env.process(fleet.offer(arrivals))
        fleet.env.run(fleet.env.process(fleet.steer(len(arrivals), duration_s)))
    decisions = fleet.steering.journal.decisions
    requests = sorted(fleet.env.finished, key=lambda request: request.at_s)
    return TrafficRun(
        spectre_version=SPECTRE_VERSION,
        settings=replace(settings, simulated=True),
        duration_s=duration_s,
        elapsed_s=max(duration_s, *(request.at_s + request.latency_s for request in requests)),
        requests=requests,
        snapshots=fleet.snapshots,
        decisions=[DecisionRecord(d.at, d.kind, d.subject, d.reason) for d in decisions],
    )


def load_policies(own: OwnPolicies, spec: FleetSpec) -> None:
    scaling = (each.replicas.policy for each in spec.models if not isinstance(each.replicas, int))
    for function in sorted({name for name in (spec.placement, *scaling) if ":" in name}):
        try:
            own.load(function)
        except PolicyError as error:
            raise ConfigError(
                f"the policy {function} cannot be imported from the current folder or "
                f"PYTHONPATH: {error}"
            ) from None


class _Fleet:
    def __init__(self, spec: FleetSpec) -> None:
        self.env = FleetEnvironment(spec.paces, spec.period_s)
        self.steering = Steering(Journal(most=None), spec.placement)
        self.snapshots: list[FleetState] = []
        self._spec, models = spec, spec.models
        self._deployments = {model.name: SimulatedDeployment(self.env, model) for model in models}
        self._lends = any(m.speculates for m in models) and not any(m.own_drafter for m in models)
        if (gpus := self._gpus()) > spec.gpus + 1e-6:
            raise ConfigError(f"the fleet starts with {gpus:g} GPUs, and has only {spec.gpus:g}")

    def offer(self, arrivals: Sequence[Arrival]) -> Generator[simpy.Event, None, None]:
        for arrival in arrivals:
            yield self.env.timeout(max(0.0, arrival.at_s - self.env.now))
            self._deployments[arrival.model].route(arrival)

    def steer(self, requests: int, duration_s: float) -> Generator[simpy.Event, None, None]:
        env, deployments = self.env, self._deployments
        while len(env.finished) < requests or env.now < duration_s:
            replicas = [r for each in deployments.values() for r in (*each.running, *each.stopping)]
            pools = {name: pool for name, each in deployments.items() if (pool := each.pool)}
            snapshot = self._measure(replicas)
            drafters_of = self._pair(replicas, snapshot, pools)
            self._scale(snapshot, pools)
            self._record(drafters_of)
            if env.now >= duration_s:
                _check_drains_in(replicas, duration_s + _LONGEST_DRAIN_HOURS * 3600 - env.now)
            yield env.timeout(env.period_s)

    def _measure(self, replicas: Sequence[SimulatedReplica]) -> Snapshot:
        return Snapshot(
            profiles={each.profile.id: each.profile for each in replicas},
            loads={each.profile.id: each.measure() for each in replicas},
            experience=self.steering.experience(self.env.now),
            draining={r.profile.id for each in self._deployments.values() for r in each.stopping},
            gpu_prices=self._spec.gpu_prices,
        )

    def _pair(
        self, replicas: Sequence[SimulatedReplica], snapshot: Snapshot, pools: Mapping[str, Pool]
    ) -> Pairings:
        steering, now, held = self.steering, self.env.now, self.steering.placement.pairings
        steering.follow(steering.own.consult(snapshot, held, pools, steering.demands, now), now)
        drafters_of = defaultdict(list, {r: [r.own_drafter] for r in replicas if r.own_drafter})
        if self._lends:
            steering.place(snapshot, held, now)
            by_id = {each.profile.id: each for each in replicas}
            for pair in steering.placement.pairings:
                drafters_of[by_id[pair.target]].append(by_id[pair.drafter])
        for target, drafter, step_cost in settle(replicas, drafters_of):
            length = expected_length(drafter.model.acceptance, target.profile.borrowing.gamma)
            ends = (target.profile, target.load), (drafter.profile, drafter.load)
            steering.learn(*ends, length, step_cost, now)
        return drafters_of

    def _scale(self, snapshot: Snapshot, pools: Mapping[str, Pool]) -> None:
        gpus, now = self._spec.gpus, self.env.now
        if not self._lends:  # so that no drafter is woken
            snapshot = dataclasses.replace(snapshot, overrides=Overrides(paused=True))
        demands = self.steering.scale(snapshot, pools, now) if pools else {}
        free_gpus = gpus - self._gpus() if gpus < math.inf else math.inf
        for name, deployment in self._deployments.items():
            lacked_gpus = deployment.lacks_gpus
            free_gpus -= deployment.scale(demands.get(name, _NO_DEMAND), free_gpus)
            if deployment.lacks_gpus and not lacked_gpus:
                reason = f"too few of the cluster's {gpus:g} are free"
                self.steering.journal.note(now, "waiting", f"{name} waits for a GPU", reason)

    def _gpus(self) -> float:
        return sum(each.replicas.total * each.model.gpus for each in self._deployments.values())

    def _record(self, drafters_of: Pairings) -> None:
        models = {name: deployment.replicas for name, deployment in self._deployments.items()}
        for model in self._spec.models:
            if own := model.own_drafter:  # they start and stop together
                models[_DEDICATED.format(model.name)] = replace(models[model.name], gpus=own.gpus)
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


def _check_drains_in(replicas: Sequence[SimulatedReplica], left_s: float) -> None:
    """Every period costs a decision, so slow enough passes would keep a run going for days."""
    for replica in replicas:
        if replica.batch.requests and replica.batch.next_event_s() > left_s:
            raise CostError(
                f"{replica.model.name} would still be answering {_LONGEST_DRAIN_HOURS} hours after "
                "the traffic ends; check its costs, or shorten its answers or its queue"
            )
