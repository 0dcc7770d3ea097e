"""Pure figures of a run: latency, goodput and replica-seconds, in all and over time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from spectre_ray.tools.bench.stats import Percentiles, percentiles, ratio
from spectre_ray.tools.bench.traffic.result import Outcome, Request, Run, Snapshot, Target


class Service(Struct, frozen=True, kw_only=True):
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


class Figures(Struct, frozen=True, kw_only=True):
    fleet: Service
    models: dict[str, Service]  # also those that had replicas and no request
    held: bool  # never if the run was stopped, since its slowest requests are those that were cut
    replica_seconds: float | None  # None if the fleet's status was never read
    replica_seconds_by_model: dict[str, float]
    peak_replicas: dict[str, int]
    pairing_seconds: float | None
    unobserved_s: float


class Interval(Struct, frozen=True, kw_only=True):
    """The requests that arrived in a stretch of the run, and what the stretch cost."""

    at_s: float
    width_s: float
    arrivals_per_s: float
    service: Service
    replica_seconds: dict[str, float]


def is_good(request: Request, target: Target) -> bool:
    return (
        request.outcome is Outcome.OK
        and request.first_token_s is not None
        and request.first_token_s <= target.first_token_s
        and (request.per_token_s or 0) <= target.per_token_s
    )


def service_of(requests: Sequence[Request], target: Target, duration_s: float) -> Service:
    outcomes = Counter(request.outcome for request in requests)
    answered = [r for r in requests if r.outcome is Outcome.OK]
    good = [r for r in answered if is_good(r, target)]
    counts = [r.speculation for r in answered if r.speculation]
    accepted = ratio(
        sum(c.accepted + c.copied_accepted for c in counts), sum(c.rounds for c in counts)
    )
    return Service(
        requests=len(requests),
        outcomes=dict(outcomes),
        good=len(good),
        good_share=ratio(len(good), len(requests) - outcomes[Outcome.CUT]),
        goodput_per_s=ratio(len(good), duration_s),
        good_tokens_per_s=ratio(sum(r.answer_tokens for r in good), duration_s),
        answer_tokens=sum(r.answer_tokens for r in answered),
        first_token_s=_percentiles(r.first_token_s for r in answered),
        per_token_s=_percentiles(r.per_token_s for r in answered),
        latency_s=_percentiles(r.latency_s for r in answered),
        accepted_length=None if accepted is None else 1 + accepted,
    )


def figures_of(run: Run) -> Figures:
    target, requests = run.settings.target, by_model(run)
    seconds: dict[str, float] = defaultdict(float)
    peaks: Counter[str] = Counter()
    pairing_seconds = 0.0
    for start_s, end_s, snapshot in spans(run):
        pairing_seconds += (end_s - start_s) * sum(pair.count for pair in snapshot.pairings)
        for model, replicas in (snapshot.models or {}).items():
            seconds[model] += (end_s - start_s) * replicas.total
            peaks[model] = max(peaks[model], replicas.total)
    observed = any(snapshot.models is not None for snapshot in run.snapshots)
    fleet = service_of(run.requests, target, run.duration_s)
    return Figures(
        fleet=fleet,
        models={m: service_of(requests[m], target, run.duration_s) for m in models_of(run)},
        held=not run.cut and (fleet.good_share or 0) >= target.share,
        replica_seconds=sum(seconds.values()) if observed else None,
        replica_seconds_by_model=dict(seconds),
        peak_replicas=dict(peaks),
        pairing_seconds=pairing_seconds if observed else None,
        unobserved_s=sum(end_s - start_s for start_s, end_s in gaps(run)),
    )


def over_time(run: Run, width_s: float) -> list[Interval]:
    """A request counts where it arrived, so goodput never exceeds arrivals."""
    count = max(1, math.ceil(run.elapsed_s / width_s))
    arrived: list[list[Request]] = [[] for _ in range(count)]
    for request in run.requests:
        arrived[min(int(request.at_s / width_s), count - 1)].append(request)
    seconds: list[dict[str, float]] = [defaultdict(float) for _ in range(count)]
    for start_s, end_s, snapshot in spans(run):
        for index in range(int(start_s / width_s), min(count, math.ceil(end_s / width_s))):
            shared_s = min(end_s, (index + 1) * width_s) - max(start_s, index * width_s)
            for model, replicas in (snapshot.models or {}).items():
                seconds[index][model] += shared_s * replicas.total
    return [
        Interval(
            at_s=index * width_s,
            width_s=width_s,
            arrivals_per_s=len(requests) / width_s,
            service=service_of(requests, run.settings.target, width_s),
            replica_seconds=dict(seconds[index]),
        )
        for index, requests in enumerate(arrived)
    ]


def interval_width_s(runs: Sequence[Run]) -> float:
    """A round width that gives at most sixty intervals, of about five requests or more."""
    wanted_s = max(
        max(run.elapsed_s / 60, 5 * run.duration_s / max(len(run.requests), 25), 1e-3)
        for run in runs
    )
    decade = 10.0 ** math.floor(math.log10(wanted_s))
    return next(step * decade for step in (1, 2, 5, 10, 20) if step * decade >= wanted_s)


def spans(run: Run) -> Iterator[tuple[float, float, Snapshot]]:
    """Cover the whole run: a snapshot holds through a gap, and the first also before itself."""
    seen = [snapshot for snapshot in run.snapshots if snapshot.models is not None]
    edges = [0.0, *(min(snapshot.at_s, run.elapsed_s) for snapshot in seen[1:]), run.elapsed_s]
    return zip(edges, edges[1:], seen, strict=False)


def gaps(run: Run) -> list[tuple[float, float]]:
    """From each failed poll to the next poll."""
    edges = [*(min(snapshot.at_s, run.elapsed_s) for snapshot in run.snapshots), run.elapsed_s]
    return [(edges[i], edges[i + 1]) for i, s in enumerate(run.snapshots) if s.models is None]


def by_model(run: Run) -> defaultdict[str, list[Request]]:
    requests = defaultdict(list)
    for request in run.requests:
        requests[request.model].append(request)
    return requests


def models_of(run: Run) -> list[str]:
    """Every model that had a request or that the fleet listed, the most asked first."""
    asked = Counter(request.model for request in run.requests)
    listed = (model for snapshot in run.snapshots for model in snapshot.models or {})
    return list(dict.fromkeys([*(model for model, _ in asked.most_common()), *listed]))


def _percentiles(values: Iterable[float | None]) -> Percentiles | None:
    return percentiles([value for value in values if value is not None])
