"""Small records of runs, with figures that can be worked out in the head."""

from spectre_ray.tools.bench.traffic.result import (
    Outcome,
    Pairings,
    Price,
    Replicas,
    Request,
    Run,
    Settings,
    Snapshot,
    Target,
)
from spectre_ray.tools.bench.traffic.schedule import Poisson, Traffic

PRICES = {"big": Price(input=1, output=4), "small": Price(output=2)}


def request(at_s, model="big", outcome=Outcome.OK, first_token_s=0.5, per_token_s=0.05):
    return Request(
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
    target = Target(first_token_s=1, per_token_s=0.1, share=0.75)
    return Run(
        settings=Settings(label=label, traffic=traffic, target=target, **settings),
        duration_s=80,
        elapsed_s=100,
        requests=requests,
        snapshots=list(snapshots),
    )


def three_ways(**settings):
    """Big has four GPUs. Small has one, and its own user from 0 to 10 s."""
    big, small, asleep = Replicas(running=1, gpus=4), Replicas(running=1, gpus=1), Replicas(gpus=1)
    fast = [request(0, "small"), request(10), request(50), request(70)]
    slow = [*fast[:2], request(50, per_token_s=0.3), request(70, per_token_s=0.3)]
    plain = [Snapshot(0, {"big": big, "small": small}), Snapshot(20, {"big": big, "small": asleep})]
    own = [Pairings("big", "own")]
    dedicated = [Snapshot(s.at_s, s.models | {"own": small}, own) for s in plain]
    lending = [Snapshot(0, {"big": big, "small": small}, [Pairings("big", "small")])]
    return (
        run(slow, plain, "plain", prices=PRICES, **settings),
        run(fast, dedicated, "dedicated", prices=PRICES, **settings),
        run(fast, lending, "lending", prices=PRICES, **settings),
    )
