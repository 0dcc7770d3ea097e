"""What each run gave a group of models and what it cost them, as the rows of results.csv."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, structs

from spectre_ray.router.prices import price_of
from spectre_ray.router.reports import Hardware
from spectre_ray.terminal import printable
from spectre_ray.tools.measurement import p90
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.traffic.figures import HOUR_S, RunFigures, ServiceLevel, revenue_of
from spectre_ray.tools.traffic.record import TrafficRun


class ResultRow(Struct, frozen=True, kw_only=True):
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
    format_version: int = 1


def scores_of(
    run: TrafficRun,
    variant: Variant,
    groups: Mapping[str, Collection[str]],
    hardware: Mapping[str, Hardware],
) -> list[ResultRow]:
    seconds = RunFigures(run).replica_seconds_by_model
    hours = {model: seconds.get(model, 0) / HOUR_S for model in hardware}
    settings, gpu_prices, scores = run.settings, variant.fleet.gpu_prices, []
    fault = next((f"{d.subject}: {d.reason}" for d in run.decisions if d.kind == "failed"), None)
    for group, models in groups.items():
        members = set(models)
        requests = [request for request in run.requests if request.model in members]
        service = ServiceLevel(requests, settings.target, run.duration_s)
        scores.append(
            ResultRow(
                arm=variant.arm,
                setting=variant.setting,
                seed=settings.traffic.seed,
                group=group,
                requests=len(requests),
                good_share=service.good_share,
                first_token_p90_s=p90(service.first_token_s),
                per_token_p90_s=p90(service.per_token_s),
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


def as_csv(scores: Iterable[ResultRow]) -> bytes:
    table = csv.writer(text := io.StringIO())
    table.writerow(ResultRow.__struct_fields__)
    table.writerows(map(_cell, structs.astuple(score)) for score in scores)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(tuple("=+-@")) + printable(value)
    return f"{value:.6g}" if isinstance(value, float) else value
