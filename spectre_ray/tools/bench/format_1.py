"""Reads a result of format 1, which holds one cell and no wall time for each wave."""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from spectre_ray.tools.bench.equation import Rounds
from spectre_ray.tools.bench.machine import Machine
from spectre_ray.tools.bench.result import (
    SPECULATIVE,
    Cell,
    CommonSettings,
    Positive,
    Result,
    Row,
    Settings,
    Wave,
)

_ESTIMATED = "Format 1 has no wall time for each wave, so the end-to-end intervals are estimates."


class _Settings(CommonSettings, frozen=True, kw_only=True):
    dataset: str | None
    temperature: float
    concurrency: Positive


class _Row(Row, frozen=True, kw_only=True):
    arm: str
    wave: int


class _Arm(Struct):
    wall_s: float


class _Comparison(Struct):
    must_match: bool


class _Report(Struct):
    settings: _Settings
    client: Machine
    arms: dict[str, _Arm]
    versus_plain: dict[str, _Comparison]
    equation: Rounds | None
    notes: list[str]
    requests: list[_Row]


def read(raw: bytes) -> Result:
    report = msgspec.json.decode(raw, type=_Report)
    old = report.settings
    cell = Cell(
        dataset=old.dataset,
        temperature=old.temperature,
        concurrency=old.concurrency,
        samples_by_rejection=not any(c.must_match for c in report.versus_plain.values()),
        rounds={SPECULATIVE: report.equation} if report.equation else {},
        # The other notes follow from the samples.
        notes=[*(n for n in report.notes if n.startswith("No throughput equation")), _ESTIMATED],
        arms={
            name: _waves([row for row in report.requests if row.arm == name], arm.wall_s)
            for name, arm in report.arms.items()
        },
    )
    settings = Settings(
        **_fields(old, CommonSettings),
        policies=[],
        datasets=[old.dataset],
        temperatures=[old.temperature],
        concurrencies=[old.concurrency],
    )
    return Result(settings=settings, client=report.client, cells=[cell])


def _waves(rows: list[_Row], wall_s: float) -> list[Wave]:
    """Share the arm's wall time among its waves, by how long their slowest requests took."""
    waves = defaultdict(list)
    for row in rows:
        waves[row.wave].append(Row(**_fields(row, Row)))
    spans = [max((r.ttft_s or 0) + r.decode_s for r in wave) for wave in waves.values()]
    whole = sum(spans)
    return [
        Wave(wall_s=wall_s * (span / whole if whole else 1 / len(spans)), requests=wave)
        for wave, span in zip(waves.values(), spans, strict=True)
    ]


def _fields(value: Struct, kind: type[Struct]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in kind.__struct_fields__}
