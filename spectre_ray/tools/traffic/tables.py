"""Lays out one run or several side by side, and says what makes their figures doubtful."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from msgspec import structs

from spectre_ray.tools.measurement import Percentiles, p90, percentiles, ratio
from spectre_ray.tools.report import (
    Table,
    fixed,
    listed,
    percent,
    side_by_side,
    significant,
    tabulate,
)
from spectre_ray.tools.traffic.figures import ScoredRun
from spectre_ray.tools.traffic.record import Outcome, Slo, TrafficRun
from spectre_ray.tools.traffic.schedule import Poisson, Traffic

_MODELS_SHOWN, _ERRORS_SHOWN = 12, 3
_LATE_S = 0.1

_Entries = dict[str, str | float | None]  # by row; a number is also shown as a multiple


def compare_runs(runs: Sequence[TrafficRun]) -> list[ScoredRun]:
    """Judge every run by the last one's target, and by the latest price given for each model."""
    target = runs[-1].settings.target
    prices = {model: price for run in runs for model, price in run.settings.prices.items()}
    names = [run.settings.label + f" ({run.basis})" * bool(run.basis) for run in runs]
    columns = []
    for number, (name, run) in enumerate(zip(names, runs, strict=True), start=1):
        settings = structs.replace(run.settings, target=target, prices=prices)
        unique = name if names.count(name) == 1 else f"{name}, run {number}"
        columns.append(ScoredRun(unique, structs.replace(run, settings=settings)))
    return columns


def titled(title: str, columns: Sequence[ScoredRun]) -> str:
    bases = {column.run.basis for column in columns}
    if not (labels := " and ".join(sorted(filter(None, bases)))):
        return title
    return f"{title} ({'partly ' * (None in bases)}{labels})"


def describe_run(column: ScoredRun) -> str:
    settings = column.run.settings
    where = f", at {settings.url}" if settings.url else ""
    plain = "" if settings.speculation else ", without speculation"
    return f"{column.name}: {describe_traffic(settings.traffic)}{where}{plain}"


def describe_traffic(traffic: Traffic) -> str:
    source = traffic.source
    if isinstance(source, Poisson):
        parts = [f"{' to '.join(f'{rate:g}' for rate in source.rates)} requests/s"]
        parts += [
            f"{b.rate:g} more from {b.at_s:g} s for {b.duration_s:g} s" for b in source.bursts
        ]
        parts.append(f"{source.prompt_tokens} tokens in and {source.answer_tokens} out")
    else:
        end = f"for {source.duration_s:g} s" if source.duration_s else "to its end"
        parts = [f"{PurePath(source.trace).name} from {source.start_s:g} s {end}"]
        scales = {"times": source.time_scale, "lengths": source.length_scale}
        scales["requests"] = source.sample
        parts += [f"{name} × {scale:g}" for name, scale in scales.items() if scale != 1]
        caps = {"in": source.max_prompt_tokens, "out": source.max_answer_tokens}
        parts += [f"at most {cap} tokens {way}" for way, cap in caps.items() if cap]
    if len(traffic.models) > 1:
        parts.append(f"Zipf {traffic.zipf:g} over {len(traffic.models)} models")
    return ", ".join([*parts, f"seed {traffic.seed}"])


def describe_target(target: Slo) -> str:
    return (
        f"A request is good if its first token comes within {target.first_token_s:g} s of its "
        f"arrival and the rest average at most {target.per_token_s:g} s. "
        f"The target holds if {target.share * 100:g}% are good."
    )


def service_table(columns: Sequence[ScoredRun]) -> Table:
    seen = [each for each in Outcome if any(c.figures.fleet.outcomes[each] for c in columns)]

    def entries(column: ScoredRun) -> _Entries:
        level = column.figures.fleet
        return {
            "Requests": str(level.requests),
            **{f"Of those, {outcome}": str(level.outcomes[outcome]) for outcome in seen},
            "Good": percent(level.good_share),
            "Goodput, requests/s": level.goodput_per_s,
            "Goodput, tokens/s": level.good_tokens_per_s,
            "First token p50 / p90 / p99, s": _spread(level.first_token_s),
            "Per token p50 / p90 / p99, s": _spread(level.per_token_s),
            "Whole p50 / p90 / p99, s": _spread(level.latency_s),
            "Accepted length": significant(level.accepted_length),
        }

    rows, remarks = _compared(columns, entries), [describe_target(columns[-1].run.settings.target)]
    return Table(titled("Service", columns), rows, remarks, list(service_warnings(columns)))


def economics_table(columns: Sequence[ScoredRun]) -> Table:
    prices, is_mixed = columns[-1].run.settings.prices, _mixes_devices(columns)
    on_gpus = any(column.economics.on_gpus for column in columns) and not is_mixed
    device, hours = ("GPU", "GPU-hours") if on_gpus else ("device", "Device-hours")

    def by_device(value: float | None) -> str | float | None:
        return significant(value) if is_mixed else value

    def entries(column: ScoredRun) -> _Entries:
        money = column.economics
        revenues = {
            "Revenue": money.revenue,
            f"Revenue per {device} per 1,000 s": by_device(money.revenue_per_device_1000_s),
            "The same, of good ones": by_device(money.good_revenue_per_device_1000_s),
        }
        return {
            "Held the target": _verdict(column),
            "Seconds charged": significant(column.run.elapsed_s),
            "Replica-seconds": column.figures.replica_seconds,
            "Pairing-seconds": significant(column.figures.pairing_seconds),
            hours: by_device(money.device_hours),
            "Of those, only drafting": significant(money.drafting_only_hours),
            "Of those, idle": significant(money.idle_hours),
            **(revenues if prices else {}),
        }

    remarks = ["Every replica is charged, also one that starts, stops, idles or only drafts."]
    if not on_gpus:
        remarks.append("A device is a replica on CPUs.")
    if prices:
        each = (f"{model} {price.input:g} / {price.output:g}" for model, price in prices.items())
        remarks.append(f"A million tokens in / out: {listed(each, _MODELS_SHOWN)}.")
    rows = _compared(columns, entries)
    return Table(titled("Economics", columns), rows, remarks, list(_cost_warnings(columns)))


def model_table(column: ScoredRun) -> Table:
    figures, models = column.figures, column.figures.models
    unseen = None if figures.replica_seconds is None else 0
    entries: dict[str, Callable[[str], str]] = {
        "Model": str,
        "Requests": lambda m: str(models[m].requests),
        "Good": lambda m: percent(models[m].good_share),
        "First token p90, s": lambda m: significant(p90(models[m].first_token_s)),
        "Per token p90, s": lambda m: significant(p90(models[m].per_token_s)),
        "Replica-seconds": lambda m: significant(figures.replica_seconds_by_model.get(m, unseen)),
        "Most replicas": lambda m: fixed(figures.peak_replicas.get(m, unseen), "d"),
    }
    if column.run.settings.prices:
        entries["Revenue"] = lambda m: significant(column.economics.revenue_by_model.get(m, 0))
    left_out = len(models) - _MODELS_SHOWN
    remarks = [f"{left_out} more models are in the JSON file."] * (left_out > 0)
    rows = tabulate(list(models)[:_MODELS_SHOWN], entries)
    return Table(f"By model: {column.name}", rows, remarks)


def service_warnings(columns: Sequence[ScoredRun]) -> Iterator[str]:
    base = columns[0]
    for column in columns:
        name, run = column.name, column.run
        if run.cut:
            yield f"{name} was stopped after {run.elapsed_s:.1f} s."
        if _offered(run) != _offered(base.run):
            yield f"{name} got other requests than {base.name}, so it has no multiples of it."
        if unsent := column.figures.fleet.outcomes[Outcome.UNSENT]:
            yield f"{name}: {unsent} requests were never sent; raise --max-in-flight."
        late = percentiles(request.late_s for request in run.requests)
        if late and late.p99 > _LATE_S:
            yield (
                f"{name}: the client sent requests late, by {late.p99:.2f} s at p99, "
                "which counts as latency; give it a core of its own."
            )
        errors = Counter(request.error for request in run.requests if request.error)
        for error, count in errors.most_common(_ERRORS_SHOWN):
            yield f"{name}, {count} of {len(run.requests)} requests: {error}"


def _cost_warnings(columns: Sequence[ScoredRun]) -> Iterator[str]:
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
    if _mixes_devices(columns):
        yield "Some runs count GPUs and others CPU replicas, so their costs do not compare."


def _mixes_devices(columns: Sequence[ScoredRun]) -> bool:
    return len({c.economics.on_gpus for c in columns if c.economics.device_hours}) > 1


def _offered(run: TrafficRun) -> object:
    """The arrivals, and what decides their lengths and texts, wherever the files were kept."""
    source = structs.asdict(run.settings.traffic.source)
    lengths = {key: value for key, value in source.items() if "tokens" in key or "length" in key}
    arrivals = sorted((request.at_s, request.model) for request in run.requests)
    datasets = [name.rpartition("/")[2] for name in run.settings.datasets]
    return arrivals, lengths, datasets, run.settings.traffic.seed


def _verdict(column: ScoredRun) -> str:
    """The fleet is not judged by what the client cut short or never sent."""
    if column.figures.held:
        return "yes"
    fleet, target = column.figures.fleet, column.run.settings.target
    at_best = ratio(fleet.good + fleet.outcomes[Outcome.UNSENT], fleet.requests) or 0
    return "unknown" if column.run.cut or at_best >= target.share else "no"


def _compared(
    columns: Sequence[ScoredRun], entries: Callable[[ScoredRun], _Entries]
) -> list[list[str]]:
    """Each later column also as a multiple of the first, if the two got the same requests."""

    def spell(value: str | float | None, base: str | float | None) -> str:
        if isinstance(value, str):
            return value
        times = None if isinstance(base, str) else ratio(value, base)
        return significant(value) + ("" if times is None else f" ({times:.2f}×)")

    first, texts = columns[0], {}
    for column in columns:
        is_fair = column is not first and _offered(column.run) == _offered(first.run)
        bases = entries(first) if is_fair else {}
        texts[column.name] = {row: spell(v, bases.get(row)) for row, v in entries(column).items()}
    return side_by_side(texts)


def _spread(values: Percentiles | None) -> str:
    return " / ".join(map(significant, (values.p50, values.p90, values.p99))) if values else "-"
