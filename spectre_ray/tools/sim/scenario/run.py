"""What `spectre simulate` does: runs a scenario's pair and fleet, and reports on them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from spectre_ray.config.validation import ConfigError
from spectre_ray.tools.costs import read_profile
from spectre_ray.tools.files import OutputFiles, as_json
from spectre_ray.tools.report import ReportWriter, listed
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.run import FleetSpec
from spectre_ray.tools.sim.scenario.arms import Arms, hold_table
from spectre_ray.tools.sim.scenario.models import models_of
from spectre_ray.tools.sim.scenario.pair import pair_table, rehearse_cells
from spectre_ray.tools.sim.scenario.schema import ARMS, Scenario
from spectre_ray.tools.sim.workload import Workload
from spectre_ray.tools.traffic.figures import encode_run
from spectre_ray.tools.traffic.plots import TRAFFIC_PLOT, draw_traffic
from spectre_ray.tools.traffic.record import ANY_MODEL
from spectre_ray.tools.traffic.tables import (
    describe_traffic,
    economics_table,
    model_table,
    service_table,
)

_REPORT, _PAIR = "report.md", "pair.json"


def run_scenario(
    path: Path, trace: Path | None, profile: Path | None, out: Path | None, force: bool
) -> None:
    scenario, report = Scenario.read(path), ReportWriter()
    profile = profile or (path.parent / scenario.profile if scenario.profile else None)
    pair, fleet, models = scenario.pair, scenario.fleet, models_of(scenario, read_profile(profile))
    arms = arms_of(scenario, models, trace) if fleet or trace else None
    arm_names = list(dict.fromkeys(fleet.arms)) if fleet else []
    names = [*[_PAIR] * bool(pair), *(f"{arm}.json" for arm in arm_names)]
    names += [*[TRAFFIC_PLOT] * bool(fleet), _REPORT]
    files = OutputFiles(force, input=[path, profile, trace])
    files.claim_in("--out", out, names)

    assumptions = list(_assumptions(scenario, models))
    if arms:
        assumptions.append(f"Traffic: {describe_traffic(arms.workload.traffic)}.")
    report.say(["Every figure here is simulated. It assumes:", *assumptions])
    if pair:
        cells = list(rehearse_cells(pair, models, scenario.host))
        if out:
            record = {"kind": "pair", "format_version": 1, "simulated": True}
            record |= {"assumptions": assumptions, "study": pair.model_dump(), "cells": cells}
            files.write(out / _PAIR, as_json(record))
        report.show(pair_table(pair, models[pair.target], cells))
    if fleet and arms:
        runs = arms.run_all(arm_names)
        report.show(service_table(runs), economics_table(runs), model_table(runs[-1]))
        if out:
            for each in runs:
                files.write(out / f"{each.arm}.json", encode_run(each.run))
            files.write(out / TRAFFIC_PLOT, draw_traffic(runs))
        if fleet.hold:
            report.show(hold_table([arms.hold(each) for each in runs], arms.drafters))
    if out:
        files.write(out / _REPORT, report.markdown())
        possible = sorted([_PAIR, TRAFFIC_PLOT, *(f"{arm}.json" for arm in ARMS)])
        if others := files.unclaimed(out / name for name in possible):
            report.say([f"Also in {out}, and not from this run: {', '.join(others)}."], "yellow")


def arms_of(scenario: Scenario, models: Mapping[str, ModelSpec], trace: Path | None) -> Arms:
    if (keys := scenario.fleet) is None:
        raise ConfigError("there is no `fleet`, so there is no traffic to play")
    # A copy's own price comes last, and so overrides its entry's.
    prices = {
        each: keys.prices[name]
        for name in sorted(keys.prices, key=models.__contains__)
        for each in ([name] if name == ANY_MODEL else scenario.expand([name], "fleet.prices"))
    }
    named = scenario.expand(keys.traffic.models, "fleet.traffic.models")
    fleet = FleetSpec(models.values(), Paces(scenario.host), keys.decision_period_s)
    return Arms(fleet, Workload(keys, trace, models, named, prices))


def _assumptions(scenario: Scenario, models: Mapping[str, ModelSpec]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for entry in scenario.models:
        model = models[entry.names[0]]
        own = f", and acceptance {model.acceptance:g}" * (entry.acceptance is not None)
        names.setdefault(model.costs.assumptions + own, []).append(entry.name)
    for phrase, named in names.items():
        yield f"For {listed(named, 16)}: {phrase}."
    yield f"For the host: {scenario.host.assumptions}."
    yield (
        f"A draft token is right with chance {scenario.acceptance:g}, compressed or not, "
        "over easy and hard stretches. Nothing is copied from a prompt or found in a cache."
    )
    if scenario.fleet:
        yield (
            "In the fleet, each replica has its device to itself, and none fails. "
            f"Placement and scaling decide every {scenario.fleet.decision_period_s:g} s."
        )
