"""Runs every variant with every seed, and keeps what there is after each run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import structs
from rich.console import Console

from spectre_ray.config.footprint import Footprint
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.markdown import markdown
from spectre_ray.tools.bench.render import say, show
from spectre_ray.tools.bench.traffic import saved
from spectre_ray.tools.bench.traffic.comparison import compare, service_warnings
from spectre_ray.tools.bench.traffic.result import Origin, Run
from spectre_ray.tools.bench.traffic.tables import describe, describe_target, share
from spectre_ray.tools.study.design import Design
from spectre_ray.tools.study.report import plot, tables
from spectre_ray.tools.study.scores import Score, as_csv, scores_of
from spectre_ray.tools.study.variants import Variant
from spectre_ray.tools.study.verdict import Standing, Unit, standings_of

_CSV, _PLOT, _REPORT, _RUNS = "results.csv", "study.svg", "report.md", "runs"
_WORTH_A_WARNING = {"skipped", "waiting", "missed"}  # kinds of decision
_SIMULATOR_KEYS = {"gpus", "start_s", "host", "acceptance"}


class Stage(Protocol):
    """Where a study runs."""

    footprints: dict[Variant, list[Footprint]]

    def run(self, variant: Variant, seed: int, announce: Callable[[str], None]) -> Run: ...


class Results:
    """Claims its files at once, so that a study does not fail after its work."""

    def __init__(
        self, design: Design, out: Path | None, inputs: Sequence[Path], force: bool
    ) -> None:
        self._design, self._out = design, out
        self._scores: dict[tuple[Variant, int], list[Score]] = {}
        self._warnings: dict[tuple[Variant, str], str] = {}  # the first of each kind
        self._outputs = Outputs(dict.fromkeys([*design.files, *inputs], "the input"), force)
        if out:
            names = [self._name(v, seed) for v in design.variants for seed in design.seeds]
            self._outputs.claim_in("--out", out, [_CSV, _PLOT, _REPORT])
            self._outputs.claim_in("--out", out / _RUNS, names)
            if others := {path.name for path in (out / _RUNS).glob("setting-*.json")} - set(names):
                raise BenchError(
                    f"{out / _RUNS} has {len(others)} run(s) of another study, such as "
                    f"{min(others)}; remove them, or choose another --out"
                )

    @property
    def has_faults(self) -> bool:
        return any(scores[0].policy_fault for scores in self._scores.values())

    def add(self, variant: Variant, run: Run, footprints: Sequence[Footprint]) -> Score:
        design, seed = self._design, run.settings.traffic.seed
        run = structs.replace(run, elapsed_s=run.duration_s)  # so that all are charged alike
        for each in (each for each in run.decisions if each.kind in _WORTH_A_WARNING):
            line = f"In {variant.title}, seed {seed}, {each.subject}: {each.reason}."
            self._warnings.setdefault((variant, each.kind), line)
        if not run.settings.simulated and (lines := list(service_warnings(compare([run])))):
            self._warnings.setdefault((variant, "service"), " ".join(lines))
        hardware = {each.config.name: each.hardware for each in footprints}
        self._scores[variant, seed] = scores = scores_of(run, variant, design.groups, hardware)
        if self._out:
            keys = {key: getattr(design.study, key) for key in sorted(_SIMULATOR_KEYS)}
            fleet = variant.fleet.model_dump(mode="json")
            origin = Origin(
                variant.arm, variant.setting, fleet, keys if run.settings.simulated else {}
            )
            content = saved.encode(structs.replace(run, origin=origin))
            self._outputs.write(self._out / _RUNS / self._name(variant, seed), content)
            every = (score for each in self._scores.values() for score in each)
            self._outputs.write(self._out / _CSV, as_csv(every))
        return scores[0]

    def report(self, console: Console) -> None:
        """On the seeds that every variant has had."""
        if not (standings := self._standings()):
            return
        design, found = self._design, tables(standings, list(self._warnings.values()))
        traffic = describe(design.offer.traffic).rpartition(", seed ")[0]
        lines = [f"Traffic: {traffic}.", describe_target(design.study.latency_target)]
        for line in lines:
            say(console, line)
        for table in found:
            show(console, table)
        if self._out:
            self._outputs.write(self._out / _REPORT, markdown(lines, found).encode())
            self._outputs.write(self._out / _PLOT, plot(standings))

    def _standings(self) -> list[Standing]:
        design, variants = self._design, self._design.variants
        whole = [s for s in design.seeds if all((v, s) in self._scores for v in variants)]
        scores = [score for v in variants for seed in whole for score in self._scores[v, seed]]
        unit = Unit.of(scores, has_prices=bool(variants[0].fleet.gpu_prices))
        return standings_of(scores, unit, design.study.latency_target.share)

    def _name(self, variant: Variant, seed: int) -> str:
        """Numbered, since an arm's name may be any text."""
        return f"setting-{self._design.variants.index(variant) + 1}-seed-{seed}.json"


def conduct(
    design: Design, stage: Stage, results: Results, announce: Callable[[str], None]
) -> None:
    """Each seed starts with another variant, so that a machine's drift favours none."""
    variants, done = design.variants, 0
    for turn, seed in enumerate(design.seeds):
        first = turn % len(variants)
        for variant in variants[first:] + variants[:first]:
            if (run := stage.run(variant, seed, announce)).cut:
                raise KeyboardInterrupt
            score, done = results.add(variant, run, stage.footprints[variant]), done + 1
            announce(
                f"Run {done} of {len(variants) * len(design.seeds)}: {variant.title}, seed {seed}: "
                f"{share(score.good_share)} good"
                + f"; {score.policy_fault}"
                * bool(score.policy_fault)
            )
