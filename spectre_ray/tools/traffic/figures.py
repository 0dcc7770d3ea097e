"""The figures of a run: latency, goodput and cost. Their attributes are the JSON's keys."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from spectre_ray.tools.completions import DraftCounts
from spectre_ray.tools.files import as_json
from spectre_ray.tools.measurement import grouped, percentiles, ratio, summed
from spectre_ray.tools.traffic.record import (
    ANY_MODEL,
    Outcome,
    ReplicaCounts,
    RequestRecord,
    Slo,
    TokenPrice,
    TrafficRun,
)

HOUR_S = 3600

_Array = NDArray[np.float64]


class Timeline:
    """The fleet in each span between its changes. A snapshot holds through a gap after it."""

    def __init__(self, run: TrafficRun) -> None:
        self.states = states = [each for each in run.snapshots if each.models is not None]
        starts_s = [each.at_s if index else 0 for index, each in enumerate(states)]
        self.edges_s: _Array = np.minimum([*starts_s, run.elapsed_s], run.elapsed_s)
        self.pairings = np.array([each.pairing_count for each in states])
        listed, absent = [each.models or {} for each in states], ReplicaCounts()
        models = dict.fromkeys(model for each in listed for model in each)
        self.counts = {model: [each.get(model, absent) for each in listed] for model in models}
        self.replicas = {m: np.array([c.total for c in own]) for m, own in self.counts.items()}

    def seconds(self, amounts: _Array, start_s: float = 0, end_s: float = math.inf) -> float:
        """The sum over that time of what has an amount in each span."""
        return float(amounts @ np.diff(self.edges_s.clip(start_s, end_s)))

    def free_s(self, requests: Iterable[RequestRecord]) -> _Array:
        """The time in each span in which none of these was in flight."""
        flights = sorted((request.at_s, request.at_s + request.latency_s) for request in requests)
        starts, ends = np.array([(0.0, 0.0), *flights]).T
        ends = np.maximum.accumulate(ends)
        starts[1:] = np.maximum(starts[1:], ends[:-1])  # so that no two overlap
        moments = np.column_stack([starts, ends]).ravel()
        busy_until = np.cumsum(np.column_stack([np.zeros(len(ends)), ends - starts]))
        busy_s: _Array = np.diff(np.interp(self.edges_s, moments, busy_until))
        return (np.diff(self.edges_s) - busy_s).clip(0)


class ServiceLevel:
    """What some requests got. Latencies are those of the answered ones."""

    def __init__(self, requests: Sequence[RequestRecord], target: Slo, duration_s: float) -> None:
        answered = [request for request in requests if request.outcome is Outcome.OK]
        good = [request for request in answered if target.is_met_by(request)]
        self.requests = len(requests)
        self.outcomes = Counter(request.outcome for request in requests)
        self.good = len(good)
        self.good_share = ratio(len(good), len(requests) - self.outcomes[Outcome.CUT])
        self.goodput_per_s = ratio(len(good), duration_s)
        self.good_tokens_per_s = ratio(sum(r.answer_tokens for r in good), duration_s)
        self.answer_tokens = sum(r.answer_tokens for r in answered)
        self.first_token_s = percentiles(r.first_token_s for r in answered)
        self.per_token_s = percentiles(r.per_token_s for r in answered)
        self.latency_s = percentiles(r.latency_s for r in answered)
        self.accepted_length = summed(DraftCounts, (r.speculation for r in answered)).mean_length


class RunFigures:
    """The fleet's seconds are None if its status was never read."""

    def __init__(self, run: TrafficRun) -> None:
        target, timeline = run.settings.target, Timeline(run)
        requests = grouped(run.requests, lambda request: request.model)
        most_asked = sorted(requests, key=lambda model: -len(requests[model]))
        models = dict.fromkeys([*most_asked, *timeline.replicas])
        seconds = {model: timeline.seconds(own) for model, own in timeline.replicas.items()}
        self.fleet = ServiceLevel(run.requests, target, run.duration_s)
        self.models = {m: ServiceLevel(requests[m], target, run.duration_s) for m in models}
        # A stopped run never holds, since its slowest requests are those that were cut.
        self.held = not run.cut and (self.fleet.good_share or 0) >= target.share
        self.replica_seconds = sum(seconds.values()) if timeline.states else None
        self.replica_seconds_by_model = seconds
        self.peak_replicas = {model: int(own.max()) for model, own in timeline.replicas.items()}
        self.pairing_seconds = timeline.seconds(timeline.pairings) if timeline.states else None
        self.unobserved_s = sum(end_s - start_s for start_s, end_s in run.gaps)


class Economics:
    """Every request earns and every replica costs. A device is a GPU or, without any, a replica."""

    def __init__(self, run: TrafficRun) -> None:
        prices, timeline = run.settings.prices, Timeline(run)
        requests = grouped(run.requests, lambda request: request.model)
        self.on_gpus = any(each.gpus for own in timeline.counts.values() for each in own)
        lent = [{pair.drafter for pair in each.pairings if pair.count} for each in timeline.states]
        device_s = drafting_s = idle_s = 0.0
        for model, counts in timeline.counts.items():
            devices = np.array([each.total * (each.gpus if self.on_gpus else 1) for each in counts])
            could_sleep_s = devices * timeline.free_s(requests.get(model, []))
            is_lent = np.array([model in drafters for drafters in lent])
            device_s += timeline.seconds(devices)
            drafting_s += float(could_sleep_s @ is_lent)
            idle_s += float(could_sleep_s @ ~is_lent)
        # The last two are the parts in which a model had no request, and so could have slept.
        self.device_hours, self.drafting_only_hours, self.idle_hours = (
            each / HOUR_S if timeline.states else None for each in (device_s, drafting_s, idle_s)
        )
        earned = {model: revenue_of(own, prices) for model, own in requests.items() if prices}
        good = filter(run.settings.target.is_met_by, run.requests)
        self.revenue = sum(earned.values()) if prices else None
        self.revenue_by_model = earned
        self.good_revenue = revenue_of(good, prices) if prices else None
        self.revenue_per_device_1000_s = ratio(self.revenue, device_s / 1000)
        self.good_revenue_per_device_1000_s = ratio(self.good_revenue, device_s / 1000)
        self.unpriced = [model for model in earned if not {model, ANY_MODEL} & prices.keys()]


class TimeStep(Struct, frozen=True):
    """The requests that arrived in a stretch of the run, and what the stretch cost."""

    at_s: float
    width_s: float
    arrivals_per_s: float
    service: ServiceLevel
    replica_seconds: dict[str, float]


@dataclass(frozen=True)
class ScoredRun:
    """A run in a report. Its name is unique there, and says if the run was not measured."""

    name: str
    run: TrafficRun

    @cached_property
    def figures(self) -> RunFigures:
        return RunFigures(self.run)

    @cached_property
    def economics(self) -> Economics:
        return Economics(self.run)


def encode_run(run: TrafficRun) -> bytes:
    """The figures are there for other programs; `load_run` ignores them."""
    steps = over_time(run, step_width_s([run]))
    figures = {"figures": RunFigures(run), "economics": Economics(run), "over_time": steps}
    return as_json(structs.asdict(run) | figures)


def over_time(run: TrafficRun, width_s: float) -> list[TimeStep]:
    """A request counts where it arrived, so goodput never exceeds arrivals."""
    count, timeline = max(1, math.ceil(run.elapsed_s / width_s)), Timeline(run)
    arrived = grouped(run.requests, lambda request: min(int(request.at_s / width_s), count - 1))

    def step(at_s: float, requests: list[RequestRecord]) -> TimeStep:
        service, end_s = ServiceLevel(requests, run.settings.target, width_s), at_s + width_s
        seconds = {m: timeline.seconds(own, at_s, end_s) for m, own in timeline.replicas.items()}
        return TimeStep(at_s, width_s, len(requests) / width_s, service, seconds)

    return [step(index * width_s, arrived[index]) for index in range(count)]


def step_width_s(runs: Sequence[TrafficRun]) -> float:
    """A round width that gives at most sixty steps, of about five requests or more."""
    wanted_s = max(
        max(run.elapsed_s / 60, 5 * run.duration_s / max(len(run.requests), 25), 1e-3)
        for run in runs
    )
    decade = 10.0 ** math.floor(math.log10(wanted_s))
    return next(step * decade for step in (1, 2, 5, 10, 20) if step * decade >= wanted_s)


def revenue_of(requests: Iterable[RequestRecord], prices: Mapping[str, TokenPrice]) -> float:
    """Only a whole answer is paid for."""
    total = 0.0
    for request in requests:
        price = prices.get(request.model) or prices.get(ANY_MODEL)
        if price and request.outcome is Outcome.OK:
            total += request.prompt_tokens * price.input + request.answer_tokens * price.output
    return total / 1e6
