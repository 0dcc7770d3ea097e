"""Lays out the figures of one run, or of several side by side, as tables of plain text."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import PurePath

from spectre_ray.tools.bench.stats import Percentiles, ratio
from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.traffic.comparison import (
    Column,
    cost_warnings,
    mixes_devices,
    same_requests,
    service_warnings,
    titled,
)
from spectre_ray.tools.bench.traffic.result import ANY_MODEL, Outcome, Target
from spectre_ray.tools.bench.traffic.schedule import Poisson, Traffic

MODELS_SHOWN = 12

_FAILURES = {
    Outcome.REFUSED: "Refused with 429",
    Outcome.ERROR: "Errors",
    Outcome.TIMEOUT: "Timed out",
    Outcome.UNSENT: "Never sent",
    Outcome.CUT: "Cut by the stop",
}
_LATENCIES = {"First token": "first_token_s", "Per token": "per_token_s", "Whole": "latency_s"}


def heading(columns: Sequence[Column]) -> list[str]:
    lines = []
    for column in columns:
        settings = column.run.settings
        where = f", at {settings.url}" if settings.url else ""
        plain = "" if settings.speculation else ", without speculation"
        lines.append(f"{column.name}: {describe(settings.traffic)}{where}{plain}")
    return lines


def describe(traffic: Traffic) -> str:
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


def describe_target(target: Target) -> str:
    return (
        f"A request is good if its first token comes within {target.first_token_s:g} s of its "
        f"arrival and the rest average at most {target.per_token_s:g} s. "
        f"The target holds if {target.share * 100:g}% are good."
    )


def tables(columns: Sequence[Column]) -> list[Table]:
    return [service_table(columns), economics_table(columns), *map(model_table, columns)]


def service_table(columns: Sequence[Column]) -> Table:
    rows = [
        _row("Requests", columns, lambda c: str(c.figures.fleet.requests)),
        _row("Answered", columns, lambda c: str(c.figures.fleet.outcomes.get(Outcome.OK, 0))),
    ]
    for outcome, name in _FAILURES.items():
        if any(counts := [column.figures.fleet.outcomes.get(outcome, 0) for column in columns]):
            rows.append([name, *map(str, counts)])
    rows += [
        _row("Good", columns, lambda c: share(c.figures.fleet.good_share)),
        _compared("Goodput, requests/s", columns, "figures.fleet.goodput_per_s"),
        _compared("Goodput, tokens/s", columns, "figures.fleet.good_tokens_per_s"),
    ]
    for name, field in _LATENCIES.items():
        spreads = [getattr(column.figures.fleet, field) for column in columns]
        rows.append([f"{name} p50 / p90 / p99, s", *map(_spread, spreads)])
    rows.append(_row("Accepted length", columns, lambda c: number(c.figures.fleet.accepted_length)))
    return Table(
        titled("Service", columns),
        ["", *(column.name for column in columns)],
        rows,
        [describe_target(columns[-1].run.settings.target)],
        list(service_warnings(columns)),
    )


def economics_table(columns: Sequence[Column]) -> Table:
    on_gpus = any(column.economics.on_gpus for column in columns) and not mixes_devices(columns)
    device, hours = ("GPU", "GPU-hours") if on_gpus else ("device", "Device-hours")
    rows = [
        _row("Held the target", columns, _verdict),
        _row("Seconds charged", columns, lambda c: number(c.run.elapsed_s)),
        _compared("Replica-seconds", columns, "figures.replica_seconds"),
        _row("Pairing-seconds", columns, lambda c: number(c.figures.pairing_seconds)),
        _compared(hours, columns, "economics.device_hours"),
        _row("Of those, only drafting", columns, lambda c: number(c.economics.drafting_only_hours)),
        _row("Of those, idle", columns, lambda c: number(c.economics.idle_hours)),
    ]
    remarks = ["Every replica is charged, also one that starts, stops, idles or only drafts."]
    if not on_gpus:
        remarks.append("A device is a replica on CPUs.")
    if prices := columns[-1].run.settings.prices:
        rate = f"Revenue per {device} per 1,000 s"
        rows += [
            _compared("Revenue", columns, "economics.revenue"),
            _compared(rate, columns, "economics.revenue_per_device_1000_s"),
            _compared(
                "The same, of good ones", columns, "economics.good_revenue_per_device_1000_s"
            ),
        ]
        listed = [
            f"{'any model' if model == ANY_MODEL else model} {price.input:g} / {price.output:g}"
            for model, price in prices.items()
        ]
        more = [f"{len(listed) - MODELS_SHOWN} more"] * (len(listed) > MODELS_SHOWN)
        remarks.append(f"A million tokens in / out: {', '.join(listed[:MODELS_SHOWN] + more)}.")
    header = ["", *(column.name for column in columns)]
    return Table(titled("Economics", columns), header, rows, remarks, list(cost_warnings(columns)))


def model_table(column: Column) -> Table:
    figures, priced = column.figures, bool(column.run.settings.prices)
    unseen = None if figures.replica_seconds is None else 0
    rows = [
        [
            model,
            str(service.requests),
            share(service.good_share),
            number(service.first_token_s.p90 if service.first_token_s else None),
            number(service.per_token_s.p90 if service.per_token_s else None),
            number(figures.replica_seconds_by_model.get(model, unseen)),
            "-" if unseen is None else str(figures.peak_replicas.get(model, 0)),
            *[number(column.economics.revenue_by_model.get(model, 0))] * priced,
        ]
        for model, service in figures.models.items()
    ]
    header = ["Model", "Requests", "Good", "First token p90, s", "Per token p90, s"]
    header += ["Replica-seconds", "Most replicas", *["Revenue"] * priced]
    left_out = len(rows) - MODELS_SHOWN
    remarks = [f"{left_out} more models are in the JSON file."] if left_out > 0 else []
    return Table(f"By model: {column.name}", header, rows[:MODELS_SHOWN], remarks)


def number(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}" if value else "0"


def _row(name: str, columns: Sequence[Column], entry: Callable[[Column], str]) -> list[str]:
    return [name, *map(entry, columns)]


def _verdict(column: Column) -> str:
    """The fleet is not judged by what the client cut short or never sent."""
    if column.figures.held:
        return "yes"
    fleet, target = column.figures.fleet, column.run.settings.target
    at_best = ratio(fleet.good + fleet.outcomes.get(Outcome.UNSENT, 0), fleet.requests) or 0
    return "unknown" if column.run.cut or at_best >= target.share else "no"


def _compared(name: str, columns: Sequence[Column], attribute: str) -> list[str]:
    """Each later column also as a multiple of the first, if the two are on one footing."""
    base, *others = map(attrgetter(attribute), columns)
    same_unit = "device" not in attribute or not mixes_devices(columns)
    row = [name, number(base)]
    for column, value in zip(columns[1:], others, strict=True):
        times = ratio(value, base) if same_unit and same_requests(column, columns[0]) else None
        row.append(number(value) + ("" if times is None else f" ({times:.2f}×)"))
    return row


def share(value: float | None) -> str:
    """Rounded down, so that a near miss does not read as the target."""
    return "-" if value is None else f"{math.floor(value * 1000 + 1e-9) / 10:.1f}%"


def _spread(values: Percentiles | None) -> str:
    return " / ".join(map(number, (values.p50, values.p90, values.p99))) if values else "-"
