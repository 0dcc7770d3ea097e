"""Small records of runs, with figures that can be worked out in the head."""

from spectre_ray.tools.traffic.record import (
    FleetState,
    Outcome,
    PairingCount,
    ReplicaCounts,
    RequestRecord,
    RunSettings,
    Slo,
    TokenPrice,
    TrafficRun,
)
from spectre_ray.tools.traffic.schedule import Poisson, Traffic

PRICES = {"big": TokenPrice(input=1, output=4), "small": TokenPrice(output=2)}


def request(at_s, model="big", outcome=Outcome.OK, first_token_s=0.5, per_token_s=0.05):
    return RequestRecord(
        at_s=at_s,
        model=model,
        outcome=outcome,
        prompt_tokens=1000,
        answer_tokens=500,
        latency_s=10,
        first_token_s=first_token_s,
        per_token_s=per_token_s,
    )


def run(requests, snapshots=(), label="run", **settings):
    traffic = Traffic(source=Poisson(rates=[1], duration_s=80), models=["big"])
    target = Slo(first_token_s=1, per_token_s=0.1, share=0.75)
    return TrafficRun(
        settings=RunSettings(label=label, traffic=traffic, target=target, **settings),
        duration_s=80,
        elapsed_s=100,
        requests=requests,
        snapshots=list(snapshots),
    )


def three_ways(**settings):
    """Big has four GPUs. Small has one, and its own user from 0 to 10 s."""
    big, small, asleep = (
        ReplicaCounts(running=1, gpus=4),
        ReplicaCounts(running=1, gpus=1),
        ReplicaCounts(gpus=1),
    )
    fast = [request(0, "small"), request(10), request(50), request(70)]
    slow = [*fast[:2], request(50, per_token_s=0.3), request(70, per_token_s=0.3)]
    plain = [
        FleetState(0, {"big": big, "small": small}),
        FleetState(20, {"big": big, "small": asleep}),
    ]
    own = [PairingCount("big", "own")]
    dedicated = [FleetState(s.at_s, s.models | {"own": small}, own) for s in plain]
    lending = [FleetState(0, {"big": big, "small": small}, [PairingCount("big", "small")])]
    return (
        run(slow, plain, "plain", prices=PRICES, **settings),
        run(fast, dedicated, "dedicated", prices=PRICES, **settings),
        run(fast, lending, "lending", prices=PRICES, **settings),
    )
