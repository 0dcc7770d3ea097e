"""Runs every variant with every seed, and keeps what there is after each run."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from msgspec import structs

from spectre_ray.config.footprint import Footprint
from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.files import OutputFiles
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.report import ReportWriter, percent
from spectre_ray.tools.study.design import Design
from spectre_ray.tools.study.live import LiveFleet
from spectre_ray.tools.study.report import draw_study, study_tables
from spectre_ray.tools.study.scores import ResultRow, as_csv, scores_of
from spectre_ray.tools.study.simulated import Simulation
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.study.verdict import Standing, Unit
from spectre_ray.tools.traffic.figures import encode_run
from spectre_ray.tools.traffic.record import Origin, TrafficRun
from spectre_ray.tools.traffic.tables import (
    compare_runs,
    describe_target,
    describe_traffic,
    service_warnings,
)

_CSV, _PLOT, _REPORT, _RUNS = "results.csv", "study.svg", "report.md", "runs"
_WORTH_A_WARNING = {"skipped", "waiting", "missed"}  # kinds of decision
_SIMULATOR_KEYS = {"gpus", "start_s", "host", "acceptance"}


class StudyResults:
    """Claims its files at once, so that a study does not fail after its work."""

    def __init__(self, design: Design, out: Path | None, files: OutputFiles) -> None:
        self._design, self._out, self._files = design, out, files
        self._scores: dict[tuple[Variant, int], list[ResultRow]] = {}
        self._warnings: dict[tuple[Variant, str], str] = {}  # the first of each kind
        if out:
            names = [self._name(v, seed) for v in design.variants for seed in design.seeds]
            files.claim_in("--out", out, [_CSV, _PLOT, _REPORT])
            files.claim_in("--out", out / _RUNS, names)
            if others := files.unclaimed((out / _RUNS).glob("setting-*.json")):
                raise ToolError(
                    f"{out / _RUNS} has {len(others)} run(s) of another study, such as "
                    f"{min(others)}; remove them, or choose another --out"
                )

    @property
    def has_faults(self) -> bool:
        return any(scores[0].policy_fault for scores in self._scores.values())

    def add(self, variant: Variant, run: TrafficRun, footprints: Sequence[Footprint]) -> ResultRow:
        design, seed = self._design, run.settings.traffic.seed
        run = structs.replace(run, elapsed_s=run.duration_s)  # so that all are charged alike
        for each in (each for each in run.decisions if each.kind in _WORTH_A_WARNING):
            line = f"In {variant.title}, seed {seed}, {each.subject}: {each.reason}."
            self._warnings.setdefault((variant, each.kind), line)
        if not run.settings.simulated and (lines := list(service_warnings(compare_runs([run])))):
            self._warnings.setdefault((variant, "service"), " ".join(lines))
        hardware = {each.config.name: each.hardware for each in footprints}
        self._scores[variant, seed] = scores = scores_of(run, variant, design.groups, hardware)
        if self._out:
            keys = {key: getattr(design.study, key) for key in sorted(_SIMULATOR_KEYS)}
            fleet = variant.fleet.model_dump(mode="json")
            origin = Origin(
                variant.arm, variant.setting, fleet, keys if run.settings.simulated else {}
            )
            content = encode_run(structs.replace(run, origin=origin))
            self._files.write(self._out / _RUNS / self._name(variant, seed), content)
            self._files.write(self._out / _CSV, as_csv(chain(*self._scores.values())))
        return scores[0]

    def report(self) -> None:
        """On the seeds that every variant has had."""
        design, report, variants = self._design, ReportWriter(), self._design.variants
        seeds = [s for s in design.seeds if all((v, s) in self._scores for v in variants)]
        if not seeds:
            return
        scores = {v: [row for seed in seeds for row in self._scores[v, seed]] for v in variants}
        unit = Unit.of(list(chain(*scores.values())), bool(variants[0].fleet.gpu_prices))
        target = design.study.latency_target
        standings = [Standing(v.title, rows, unit, target.share) for v, rows in scores.items()]
        traffic = describe_traffic(design.workload.traffic).rpartition(", seed ")[0]
        report.say([f"Traffic: {traffic}.", describe_target(target)])
        report.show(*study_tables(standings, design.groups, list(self._warnings.values())))
        if self._out:
            self._files.write(self._out / _REPORT, report.markdown())
            self._files.write(self._out / _PLOT, draw_study(standings, design.groups))

    def _name(self, variant: Variant, seed: int) -> str:
        """Numbered, since an arm's name may be any text."""
        return f"setting-{self._design.variants.index(variant) + 1}-seed-{seed}.json"


def run_study(design: Design, testbed: Simulation | LiveFleet, results: StudyResults) -> None:
    """Each seed starts with another variant, so that a machine's drift favours none."""
    runs = [
        (variant, seed)
        for turn, seed in enumerate(design.seeds)
        for variant in rotated(design.variants, turn)
    ]
    try:
        for number, (variant, seed) in enumerate(runs, start=1):
            if (run := testbed.run(variant, *design.workload.draw(variant.title, seed))).cut:
                raise KeyboardInterrupt
            row = results.add(variant, run, testbed.footprints[variant])
            fault = f"; {row.policy_fault}" * bool(row.policy_fault)
            announce(
                f"Run {number} of {len(runs)}: {variant.title}, seed {seed}: "
                f"{percent(row.good_share)} good{fault}"
            )
    finally:
        results.report()
