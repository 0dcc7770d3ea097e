"""Pure figures of a run: latency, goodput and what it cost, in all and over time."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct, structs

from spectre_ray.tools.completions import DraftCounts
from spectre_ray.tools.files import as_json
from spectre_ray.tools.measurement import Percentiles, percentiles, ratio, summed
from spectre_ray.tools.traffic.record import (
    ANY_MODEL,
    FleetState,
    Outcome,
    RequestRecord,
    Slo,
    TokenPrice,
    TrafficRun,
)

HOUR_S = 3600


class ServiceLevel(Struct, frozen=True, kw_only=True):
    """What some requests got. Latencies are those of the answered ones."""

    requests: int
    outcomes: dict[Outcome, int]
    good: int
    good_share: float | None  # of the requests that were not cut
    goodput_per_s: float | None
    good_tokens_per_s: float | None
    answer_tokens: int
    first_token_s: Percentiles | None
    per_token_s: Percentiles | None
    latency_s: Percentiles | None
    accepted_length: float | None


class RunFigures(Struct, frozen=True, kw_only=True):
    fleet: ServiceLevel
    models: dict[str, ServiceLevel]  # also those that had replicas and no request
    held: bool  # never if the run was stopped, since its slowest requests are those that were cut
    replica_seconds: float | None  # None if the fleet's status was never read
    replica_seconds_by_model: dict[str, float]
    peak_replicas: dict[str, int]
    pairing_seconds: float | None
    unobserved_s: float


class Economics(Struct, frozen=True, kw_only=True):
    """A device is a GPU or, in a fleet that has none, a replica."""

    on_gpus: bool
    device_hours: float | None  # None if the fleet's status was never read
    # The parts of it in which a model had no request of its own, and so could have slept.
    drafting_only_hours: float | None
    idle_hours: float | None
    revenue: float | None  # None without prices
    revenue_by_model: dict[str, float]
    good_revenue: float | None  # from the requests that met the target
    revenue_per_device_1000_s: float | None
    good_revenue_per_device_1000_s: float | None
    unpriced: list[str]


class TimeStep(Struct, frozen=True, kw_only=True):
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
        return run_figures(self.run)

    @cached_property
    def economics(self) -> Economics:
        return economics_of(self.run)


def encode_run(run: TrafficRun) -> bytes:
    """The figures are there for other programs; `load_run` ignores them."""
    steps = over_time(run, step_width_s([run]))
    figures = {"figures": run_figures(run), "economics": economics_of(run), "over_time": steps}
    return as_json(structs.asdict(run) | figures)


def is_good(request: RequestRecord, target: Slo) -> bool:
    return (
        request.outcome is Outcome.OK
        and request.first_token_s is not None
        and request.first_token_s <= target.first_token_s
        and (request.per_token_s or 0) <= target.per_token_s
    )


def service_of(requests: Sequence[RequestRecord], target: Slo, duration_s: float) -> ServiceLevel:
    outcomes = Counter(request.outcome for request in requests)
    answered = [r for r in requests if r.outcome is Outcome.OK]
    good = [r for r in answered if is_good(r, target)]
    return ServiceLevel(
        requests=len(requests),
        outcomes=dict(outcomes),
        good=len(good),
        good_share=ratio(len(good), len(requests) - outcomes[Outcome.CUT]),
        goodput_per_s=ratio(len(good), duration_s),
        good_tokens_per_s=ratio(sum(r.answer_tokens for r in good), duration_s),
        answer_tokens=sum(r.answer_tokens for r in answered),
        first_token_s=percentiles(r.first_token_s for r in answered),
        per_token_s=percentiles(r.per_token_s for r in answered),
        latency_s=percentiles(r.latency_s for r in answered),
        accepted_length=summed(DraftCounts, (r.speculation for r in answered)).mean_length,
    )


def run_figures(run: TrafficRun) -> RunFigures:
    target, requests = run.settings.target, _by_model(run)
    seconds: dict[str, float] = defaultdict(float)
    peaks: Counter[str] = Counter()
    pairing_seconds = 0.0
    for start_s, end_s, snapshot in spans(run):
        pairing_seconds += (end_s - start_s) * snapshot.pairing_count
        for model, replicas in (snapshot.models or {}).items():
            seconds[model] += (end_s - start_s) * replicas.total
            peaks[model] = max(peaks[model], replicas.total)
    observed = any(snapshot.models is not None for snapshot in run.snapshots)
    fleet = service_of(run.requests, target, run.duration_s)
    return RunFigures(
        fleet=fleet,
        models={m: service_of(requests[m], target, run.duration_s) for m in run.models},
        held=not run.cut and (fleet.good_share or 0) >= target.share,
        replica_seconds=sum(seconds.values()) if observed else None,
        replica_seconds_by_model=dict(seconds),
        peak_replicas=dict(peaks),
        pairing_seconds=pairing_seconds if observed else None,
        unobserved_s=sum(end_s - start_s for start_s, end_s in gaps(run)),
    )


def over_time(run: TrafficRun, width_s: float) -> list[TimeStep]:
    """A request counts where it arrived, so goodput never exceeds arrivals."""
    count = max(1, math.ceil(run.elapsed_s / width_s))
    arrived: list[list[RequestRecord]] = [[] for _ in range(count)]
    for request in run.requests:
        arrived[min(int(request.at_s / width_s), count - 1)].append(request)
    seconds: list[dict[str, float]] = [defaultdict(float) for _ in range(count)]
    for start_s, end_s, snapshot in spans(run):
        for index in range(int(start_s / width_s), min(count, math.ceil(end_s / width_s))):
            shared_s = min(end_s, (index + 1) * width_s) - max(start_s, index * width_s)
            for model, replicas in (snapshot.models or {}).items():
                seconds[index][model] += shared_s * replicas.total
    return [
        TimeStep(
            at_s=index * width_s,
            width_s=width_s,
            arrivals_per_s=len(requests) / width_s,
            service=service_of(requests, run.settings.target, width_s),
            replica_seconds=dict(seconds[index]),
        )
        for index, requests in enumerate(arrived)
    ]


def step_width_s(runs: Sequence[TrafficRun]) -> float:
    """A round width that gives at most sixty steps, of about five requests or more."""
    wanted_s = max(
        max(run.elapsed_s / 60, 5 * run.duration_s / max(len(run.requests), 25), 1e-3)
        for run in runs
    )
    decade = 10.0 ** math.floor(math.log10(wanted_s))
    return next(step * decade for step in (1, 2, 5, 10, 20) if step * decade >= wanted_s)


def spans(run: TrafficRun) -> Iterator[tuple[float, float, FleetState]]:
    """Cover the whole run: a snapshot holds through a gap, and the first also before itself."""
    seen = [snapshot for snapshot in run.snapshots if snapshot.models is not None]
    edges = [0.0, *(min(snapshot.at_s, run.elapsed_s) for snapshot in seen[1:]), run.elapsed_s]
    return zip(edges, edges[1:], seen, strict=False)


def gaps(run: TrafficRun) -> list[tuple[float, float]]:
    """From each failed poll to the next poll."""
    edges = [*(min(snapshot.at_s, run.elapsed_s) for snapshot in run.snapshots), run.elapsed_s]
    return [(edges[i], edges[i + 1]) for i, s in enumerate(run.snapshots) if s.models is None]


def _by_model(run: TrafficRun) -> defaultdict[str, list[RequestRecord]]:
    requests = defaultdict(list)
    for request in run.requests:
        requests[request.model].append(request)
    return requests


def economics_of(run: TrafficRun) -> Economics:
    """Every model's requests earn and every replica costs, the tail's as much as the head's."""
    prices, requests = run.settings.prices, _by_model(run)
    on_gpus = any(r.gpus for s in run.snapshots for r in (s.models or {}).values())
    device_s, drafting_s, idle_s = _device_seconds(run, on_gpus) or (None, None, None)
    earned = {model: revenue_of(own, prices) for model, own in requests.items() if prices}
    revenue = sum(earned.values()) if prices else None
    good = (request for request in run.requests if is_good(request, run.settings.target))
    good_revenue = revenue_of(good, prices) if prices else None
    thousands_s = ratio(device_s, 1000)
    return Economics(
        on_gpus=on_gpus,
        device_hours=ratio(device_s, HOUR_S),
        drafting_only_hours=ratio(drafting_s, HOUR_S),
        idle_hours=ratio(idle_s, HOUR_S),
        revenue=revenue,
        revenue_by_model=earned,
        good_revenue=good_revenue,
        revenue_per_device_1000_s=ratio(revenue, thousands_s),
        good_revenue_per_device_1000_s=ratio(good_revenue, thousands_s),
        unpriced=[model for model in earned if model not in prices and ANY_MODEL not in prices],
    )


def revenue_of(requests: Iterable[RequestRecord], prices: Mapping[str, TokenPrice]) -> float:
    """Only a whole answer is paid for."""
    total = 0.0
    for request in requests:
        price = prices.get(request.model) or prices.get(ANY_MODEL)
        if price and request.outcome is Outcome.OK:
            total += request.prompt_tokens * price.input + request.answer_tokens * price.output
    return total / 1e6


def _device_seconds(run: TrafficRun, on_gpus: bool) -> tuple[float, float, float] | None:
    """In all; of models that only drafted; and of models that did nothing."""
    if not (covered := list(spans(run))):
        return None
    requests = _by_model(run)
    busy = {model: _Busy(own) for model, own in requests.items()}
    never = _Busy([])
    total_s = drafting_s = idle_s = 0.0
    for start_s, end_s, snapshot in covered:
        drafters = {pair.drafter for pair in snapshot.pairings if pair.count}
        for model, replicas in (snapshot.models or {}).items():
            devices = replicas.total * (replicas.gpus if on_gpus else 1)
            own = busy.get(model, never)
            free_s = max(0.0, end_s - start_s - (own.until(end_s) - own.until(start_s)))
            total_s += devices * (end_s - start_s)
            if model in drafters:
                drafting_s += devices * free_s
            else:
                idle_s += devices * free_s
    return total_s, drafting_s, idle_s


class _Busy:
    """The time in which at least one of some requests was in flight."""

    def __init__(self, requests: Iterable[RequestRecord]) -> None:
        self._starts, self._ends, self._before = [0.0], [0.0], [0.0]
        for start_s, end_s in sorted((r.at_s, r.at_s + r.latency_s) for r in requests):
            if start_s > self._ends[-1]:
                self._before.append(self._before[-1] + self._ends[-1] - self._starts[-1])
                self._starts.append(start_s)
                self._ends.append(end_s)
            self._ends[-1] = max(self._ends[-1], end_s)

    def until(self, at_s: float) -> float:
        index = bisect_right(self._starts, at_s) - 1
        return self._before[index] + min(at_s, self._ends[index]) - self._starts[index]
