"""Puts runs on one footing, and says what makes their figures doubtful or unfair to compare."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from spectre_ray.tools.bench.stats import percentiles
from spectre_ray.tools.bench.traffic.economics import Economics, economics_of
from spectre_ray.tools.bench.traffic.figures import Figures, figures_of
from spectre_ray.tools.bench.traffic.result import Outcome, Run

LATE_S = 0.1
ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Column:
    """A run in a report. Its name is unique there, and says if the run was not measured."""

    name: str
    run: Run
    figures: Figures
    economics: Economics


def compare(runs: Sequence[Run]) -> list[Column]:
    """Judge every run by the last one's target, and by the latest price given for each model."""
    target = runs[-1].settings.target
    prices = {model: price for run in runs for model, price in run.settings.prices.items()}
    names = [run.settings.label + f" ({run.basis})" * bool(run.basis) for run in runs]
    columns = []
    for number, (name, run) in enumerate(zip(names, runs, strict=True), start=1):
        settings = structs.replace(run.settings, target=target, prices=prices)
        judged = structs.replace(run, settings=settings)
        unique = name if names.count(name) == 1 else f"{name}, run {number}"
        columns.append(Column(unique, judged, figures_of(judged), economics_of(judged)))
    return columns


def titled(title: str, columns: Sequence[Column]) -> str:
    bases = {column.run.basis for column in columns}
    if not (labels := " and ".join(sorted(filter(None, bases)))):
        return title
    return f"{title} ({'partly ' * (None in bases)}{labels})"


def service_warnings(columns: Sequence[Column]) -> Iterator[str]:
    base = columns[0]
    for column in columns:
        name, run = column.name, column.run
        if run.cut:
            yield f"{name} was stopped after {run.elapsed_s:.1f} s."
        if not same_requests(column, base):
            yield f"{name} got other requests than {base.name}, so it has no multiples of it."
        if unsent := column.figures.fleet.outcomes.get(Outcome.UNSENT):
            yield f"{name}: {unsent} requests were never sent; raise --max-in-flight."
        late = percentiles([request.late_s for request in run.requests])
        if late and late.p99 > LATE_S:
            yield (
                f"{name}: the client sent requests late, by {late.p99:.2f} s at p99, "
                "which counts as latency; give it a core of its own."
            )
        errors = Counter(request.error for request in run.requests if request.error)
        for error, count in errors.most_common(ERRORS_SHOWN):
            yield f"{name}, {count} of {len(run.requests)} requests: {error}"


def cost_warnings(columns: Sequence[Column]) -> Iterator[str]:
    for column in columns:
        name, figures = column.name, column.figures
        if figures.replica_seconds is None:
            yield f"{name}: /fleet/status was never read, so replicas and costs are unknown."
        elif figures.unobserved_s:
            yield (
                f"{name}: /fleet/status failed for {figures.unobserved_s:.1f} s, "
                "which are charged at the last counts seen."
            )
        if unpriced := column.economics.unpriced:
            yield f"{name}: {', '.join(unpriced)} earned nothing for want of a price."
    if mixes_devices(columns):
        yield "Some runs count GPUs and others CPU replicas, so their costs do not compare."


def mixes_devices(columns: Sequence[Column]) -> bool:
    return len({c.economics.on_gpus for c in columns if c.economics.device_hours}) > 1


def same_requests(one: Column, other: Column) -> bool:
    return _offered(one.run) == _offered(other.run)


def _offered(run: Run) -> object:
    """The arrivals, and what decides their lengths and texts, wherever the files were kept."""
    source = structs.asdict(run.settings.traffic.source)
    lengths = {key: value for key, value in source.items() if "tokens" in key or "length" in key}
    arrivals = sorted((request.at_s, request.model) for request in run.requests)
    datasets = [name.rpartition("/")[2] for name in run.settings.datasets]
    return arrivals, lengths, datasets, run.settings.traffic.seed
