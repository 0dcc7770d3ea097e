"""What a sweep measured: the raw samples from which every figure is computed."""

from itertools import product
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, json

from spectre_ray.speculation.ledger import Totals
from spectre_ray.tools.bench.equation import Rounds
from spectre_ray.tools.completions import Completion
from spectre_ray.tools.files import Formats
from spectre_ray.tools.measurement import Machine, grouped

# Every other arm is named after its policy.
PLAIN, SPECULATIVE, PEER = "plain", "speculative", "peer"

_ESTIMATED = "Format 1 has no wall time for each wave, so the end-to-end intervals are estimates."

CellKey = tuple[str | None, float, int]  # a cell's dataset, temperature and concurrency


class SweepSettings(Struct, frozen=True, kw_only=True):
    url: str
    model: str | None
    peer_url: str | None
    peer_model: str | None
    limit: int | None
    waves: int | None = None
    max_tokens: int
    seed: Annotated[int, Meta(ge=0)]
    repeats: int
    timeout_s: float
    policies: list[str]
    datasets: list[str | None]  # None is the built-in prompts
    temperatures: list[float]
    concurrencies: list[int]

    @property
    def grid(self) -> list[CellKey]:
        return list(product(self.datasets, self.temperatures, self.concurrencies))


class SweepRequest(Completion, frozen=True, kw_only=True):
    """One timed request."""

    prompt: str
    category: str | None = None
    repeat: int


class Wave(Struct, frozen=True, kw_only=True):
    """Requests sent together to one arm, and what the target counted for them if that was read."""

    wall_s: float
    totals: Totals | None = None
    requests: Annotated[list[SweepRequest], Meta(min_length=1)]


class SweepCell(Struct, frozen=True, kw_only=True):
    """One dataset at one temperature and concurrency, on every arm."""

    dataset: str | None
    temperature: float
    concurrency: Annotated[int, Meta(ge=1)]
    samples_by_rejection: bool
    on_gpu: bool = False
    emulated: bool = False
    rounds: dict[str, Rounds]
    notes: list[str]
    arms: dict[str, list[Wave]]

    def __post_init__(self) -> None:
        sent = {
            tuple(tuple((row.prompt, row.category) for row in wave.requests) for wave in waves)
            for waves in self.arms.values()
        }
        if not self.arms.get(PLAIN) or len(self.arms) < 2 or len(sent) > 1:
            raise ValueError("a cell needs the plain arm and others, all with the same waves")

    @property
    def key(self) -> CellKey:
        return self.dataset, self.temperature, self.concurrency


class Sweep(Struct, frozen=True, kw_only=True):
    format_version: int = 2
    settings: SweepSettings
    client: Machine
    cells: list[SweepCell]

    @property
    def emulated(self) -> bool:
        return any(cell.emulated for cell in self.cells)


def requests_of(waves: list[Wave]) -> list[SweepRequest]:
    return [row for wave in waves for row in wave.requests]


def _format_1(text: str) -> Sweep:
    """It holds one cell, with a wall time for each arm and none for each wave."""
    old: dict[str, Any] = json.decode(text)
    try:
        settings, rows = old["settings"], grouped(old["requests"], lambda row: row["arm"])
        arms = {arm: _waves(rows[arm], figures["wall_s"]) for arm, figures in old["arms"].items()}
        cell = settings | {
            "samples_by_rejection": not any(c["must_match"] for c in old["versus_plain"].values()),
            "rounds": {SPECULATIVE: old["equation"]} if old["equation"] else {},
            # The other notes follow from the samples.
            "notes": [*(n for n in old["notes"] if n.startswith("No throughput")), _ESTIMATED],
            "arms": arms,
        }
        settings = settings | {
            "policies": [],
            "datasets": [settings["dataset"]],
            "temperatures": [settings["temperature"]],
            "concurrencies": [settings["concurrency"]],
        }
        return convert({"settings": settings, "client": old["client"], "cells": [cell]}, Sweep)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"format 1 has other keys ({error!r})") from error


def _waves(rows: list[dict[str, Any]], wall_s: float) -> list[Wave]:
    """Shares the time among them, by how long their slowest requests took."""
    waves = convert([*grouped(rows, lambda row: row["wave"]).values()], list[list[SweepRequest]])
    spans = [max((r.ttft_s or 0) + r.decode_s for r in wave) for wave in waves]
    whole = sum(spans)
    return [
        Wave(wall_s=wall_s * (span / whole if whole else 1 / len(spans)), requests=wave)
        for wave, span in zip(waves, spans, strict=True)
    ]


SWEEP_FORMATS: Formats[Sweep] = {(None, 1): _format_1, (None, 2): json.Decoder(Sweep).decode}
