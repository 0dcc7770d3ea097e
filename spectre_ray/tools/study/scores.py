"""What each run gave a group of models and what it cost them, and a table of that as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, structs

from spectre_ray.router.prices import price_of
from spectre_ray.router.reports import Hardware
from spectre_ray.tools.bench.text import printable
from spectre_ray.tools.bench.traffic.economics import HOUR_S, revenue_of
from spectre_ray.tools.bench.traffic.figures import service_of, spans
from spectre_ray.tools.bench.traffic.result import Run
from spectre_ray.tools.study.variants import Variant

FORMAT_VERSION = 1


class Score(Struct, frozen=True, kw_only=True):
    """A row of results.csv."""

    arm: str
    setting: str
    seed: int
    group: str
    requests: int
    good_share: float | None
    first_token_p90_s: float | None
    per_token_p90_s: float | None
    replica_hours: float
    gpu_hours: float
    cost: float
    revenue: float | None
    policy_fault: str | None
    charged_s: float
    basis: str
    spectre_version: str | None
    format_version: int = FORMAT_VERSION


def scores_of(
    run: Run,
    variant: Variant,
    groups: Mapping[str, Collection[str]],
    hardware: Mapping[str, Hardware],
) -> list[Score]:
    hours: Counter[str] = Counter()
    for start_s, end_s, snapshot in spans(run):
        for model, replicas in (snapshot.models or {}).items():
            hours.update({model: replicas.total * (end_s - start_s) / HOUR_S})
    settings, gpu_prices, scores = run.settings, variant.fleet.gpu_prices, []
    fault = next((f"{d.subject}: {d.reason}" for d in run.decisions if d.kind == "failed"), None)
    for group, models in groups.items():
        members = set(models)
        requests = [request for request in run.requests if request.model in members]
        service = service_of(requests, settings.target, run.duration_s)
        scores.append(
            Score(
                arm=variant.arm,
                setting=variant.setting,
                seed=settings.traffic.seed,
                group=group,
                requests=len(requests),
                good_share=service.good_share,
                first_token_p90_s=service.first_token_s.p90 if service.first_token_s else None,
                per_token_p90_s=service.per_token_s.p90 if service.per_token_s else None,
                replica_hours=sum(hours[model] for model in models),
                gpu_hours=sum(hours[model] * hardware[model].gpus for model in models),
                cost=sum(hours[model] * price_of(hardware[model], gpu_prices) for model in models),
                revenue=revenue_of(requests, settings.prices) if settings.prices else None,
                policy_fault=fault,
                charged_s=run.elapsed_s,
                basis=run.basis or "measured",
                spectre_version=run.spectre_version,
            )
        )
    return scores


def as_csv(scores: Iterable[Score]) -> bytes:
    table = csv.writer(text := io.StringIO())
    table.writerow(Score.__struct_fields__)
    table.writerows(map(_cell, structs.astuple(score)) for score in scores)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(tuple("=+-@")) + printable(value)
    return f"{value:.6g}" if isinstance(value, float) else value
