"""Runs a scenario's studies, shows their tables, and keeps what they made."""

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from spectre_ray.bench import files
from spectre_ray.bench.markdown import markdown
from spectre_ray.bench.render import open_stdout, say, show
from spectre_ray.bench.tables import Table
from spectre_ray.bench.traffic import saved
from spectre_ray.bench.traffic.comparison import Column
from spectre_ray.bench.traffic.output import PLOT_NAME
from spectre_ray.bench.traffic.tables import describe, economics_table, model_table, service_table
from spectre_ray.sim.scenario.arms import TITLES, Arms
from spectre_ray.sim.scenario.pair import cells_of
from spectre_ray.sim.scenario.schema import FleetStudy, PairStudy
from spectre_ray.sim.scenario.setup import Setup
from spectre_ray.sim.scenario.tables import assumptions, hold_table, pair_table

PAIR_FORMAT = 1


def report(
    setup: Setup, trace: Path | None, out: Path | None, announce: Callable[[str], None]
) -> None:
    scenario, console = setup.scenario, open_stdout()
    arms = setup.arms(trace, announce) if scenario.fleet or trace else None
    if out:
        files.make_folder(out)
    lines = list(assumptions(scenario, setup.models, setup.host))
    if arms:
        lines.append(f"Traffic: {describe(arms.settings.traffic)}.")
    for line in lines:
        say(console, line)

    tables = []
    if scenario.pair:
        tables.append(_pair(setup, scenario.pair, lines, out, announce))
        show(console, tables[-1])
    if scenario.fleet and arms:
        for table in _fleet(arms, scenario.fleet, out):
            tables.append(table)
            show(console, table)
    if out:
        files.write(out / "report.md", markdown(lines, tables).encode())


def _pair(
    setup: Setup,
    study: PairStudy,
    lines: list[str],
    out: Path | None,
    announce: Callable[[str], None],
) -> Table:
    cells = []
    for cell in cells_of(study, setup.models, setup.host):
        cells.append(cell)
        announce(f"rehearsed {cell.policy} at concurrency {cell.concurrency}")
    if out:
        record = {"kind": "pair", "format_version": PAIR_FORMAT, "simulated": True}
        record |= {"assumptions": lines[1:], "study": study.model_dump(), "cells": cells}
        files.write(out / "pair.json", msgspec.json.encode(record) + b"\n")
    return pair_table(study, setup.models, cells)


def _fleet(arms: Arms, study: FleetStudy, out: Path | None) -> Iterator[Table]:
    results = [arms.run(arm) for arm in dict.fromkeys(study.arms)]
    columns = [
        Column(f"{TITLES[result.arm]} (simulated)", result.run, result.figures, result.economics)
        for result in results
    ]
    yield from (service_table(columns), economics_table(columns), model_table(columns[-1]))
    if out:
        # matplotlib takes a second to import.
        from spectre_ray.bench.traffic.plots import draw

        for result in results:
            saved.save(out / f"{result.arm}.json", result.run)
        files.write(out / PLOT_NAME, draw(columns))
    if study.hold:
        yield hold_table([arms.hold(result) for result in results], arms.drafters)
