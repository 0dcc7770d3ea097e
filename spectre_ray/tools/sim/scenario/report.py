"""Runs a scenario's studies, shows their tables, and keeps what they made."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.markdown import markdown
from spectre_ray.tools.bench.render import open_stdout, say, show
from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.traffic import saved
from spectre_ray.tools.bench.traffic.comparison import Column
from spectre_ray.tools.bench.traffic.output import PLOT_NAME
from spectre_ray.tools.bench.traffic.tables import (
    describe,
    economics_table,
    model_table,
    service_table,
)
from spectre_ray.tools.sim.scenario.arms import TITLES, Arms
from spectre_ray.tools.sim.scenario.pair import cells_of
from spectre_ray.tools.sim.scenario.schema import ARMS, FleetStudy, PairStudy, Scenario
from spectre_ray.tools.sim.scenario.setup import Setup
from spectre_ray.tools.sim.scenario.tables import assumptions, hold_table, pair_table

PAIR_FORMAT = 1
_REPORT_NAME, _PAIR_NAME = "report.md", "pair.json"

Keep = Callable[[str, bytes], None]  # writes a file, by its name


def report(
    setup: Setup, trace: Path | None, out: Path | None, force: bool, announce: Callable[[str], None]
) -> None:
    scenario, console = setup.scenario, open_stdout()
    arms = setup.arms(trace, announce) if scenario.fleet or trace else None
    inputs = dict.fromkeys([*setup.files, *filter(None, [trace])], "the input")
    keep = _claim(out, scenario, Outputs(inputs, force)) if out else None
    lines = list(assumptions(scenario, setup.models, setup.host))
    if arms:
        lines.append(f"Traffic: {describe(arms.settings.traffic)}.")
    for line in lines:
        say(console, line)

    tables = []
    if scenario.pair:
        tables.append(_pair(setup, scenario.pair, lines, keep, announce))
        show(console, tables[-1])
    if scenario.fleet and arms:
        for table in _fleet(arms, scenario.fleet, keep):
            tables.append(table)
            show(console, table)
    if keep:
        keep(_REPORT_NAME, markdown(lines, tables).encode())
    if out and (others := _from_other_runs(out, scenario, inputs)):
        say(console, f"Also in {out}, and not from this run: {', '.join(others)}.", "yellow")


def _names(scenario: Scenario) -> list[str]:
    names = [_PAIR_NAME] if scenario.pair else []
    if scenario.fleet:
        names += [*(f"{arm}.json" for arm in dict.fromkeys(scenario.fleet.arms)), PLOT_NAME]
    return [*names, _REPORT_NAME]


def _from_other_runs(out: Path, scenario: Scenario, inputs: Iterable[Path]) -> list[str]:
    possible = {_PAIR_NAME, PLOT_NAME, *(f"{arm}.json" for arm in ARMS)}
    paths = (out / name for name in sorted(possible - set(_names(scenario))))
    read = {path.resolve() for path in inputs}
    return [path.name for path in paths if path.is_file() and path.resolve() not in read]


def _claim(out: Path, scenario: Scenario, outputs: Outputs) -> Keep:
    outputs.claim_in("--out", out, _names(scenario))
    return lambda name, content: outputs.write(out / name, content)


def _pair(
    setup: Setup,
    study: PairStudy,
    lines: list[str],
    keep: Keep | None,
    announce: Callable[[str], None],
) -> Table:
    cells = []
    for cell in cells_of(study, setup.models, setup.host):
        cells.append(cell)
        announce(f"rehearsed {cell.policy} at concurrency {cell.concurrency}")
    if keep:
        record = {"kind": "pair", "format_version": PAIR_FORMAT, "simulated": True}
        record |= {"assumptions": lines[1:], "study": study.model_dump(), "cells": cells}
        keep(_PAIR_NAME, msgspec.json.encode(record) + b"\n")
    return pair_table(study, setup.models, cells)


def _fleet(arms: Arms, study: FleetStudy, keep: Keep | None) -> Iterator[Table]:
    results = arms.run_all(dict.fromkeys(study.arms))
    columns = [
        Column(f"{TITLES[result.arm]} (simulated)", result.run, result.figures, result.economics)
        for result in results
    ]
    yield from (service_table(columns), economics_table(columns), model_table(columns[-1]))
    if keep:
        # matplotlib takes a second to import.
        from spectre_ray.tools.bench.traffic.plots import draw

        for result in results:
            keep(f"{result.arm}.json", saved.encode(result.run))
        keep(PLOT_NAME, draw(columns))
    if study.hold:
        yield hold_table([arms.hold(result) for result in results], arms.drafters)
