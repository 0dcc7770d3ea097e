"""Lays out a sweep's figures as tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from spectre_ray.tools.bench.equation import Equation
from spectre_ray.tools.bench.figures import CellFigures, Comparison, Mismatch, Ratio, SpeedUps
from spectre_ray.tools.bench.record import PEER, PLAIN, SweepSettings
from spectre_ray.tools.completions import Summary
from spectre_ray.tools.report import Table, fixed

_MISMATCHES_SHOWN = 3

_Entry = Callable[[Comparison, str], str]  # what a table shows for an arm


_FIGURES: dict[str, Callable[[Summary], str]] = {
    "End-to-end tokens/s": lambda s: fixed(s.end_to_end_tokens_per_s),
    "Decode tokens/s": lambda s: fixed(s.decode_tokens_per_s),
    "Prefill tokens/s": lambda s: fixed(s.prefill_tokens_per_s),
    "First token p50, ms": lambda s: _ms(s.ttft_s.p50 if s.ttft_s else None),
    "Inter-token p50, ms": lambda s: _ms(s.inter_token_s.p50 if s.inter_token_s else None),
    "Inter-token p90, ms": lambda s: _ms(s.inter_token_s.p90 if s.inter_token_s else None),
    "Inter-token p99, ms": lambda s: _ms(s.inter_token_s.p99 if s.inter_token_s else None),
    "Longest gap, ms": lambda s: _ms(s.longest_gap_s),
    "Tokens generated": lambda s: str(s.completion_tokens),
    "Accepted length": lambda s: fixed(s.accepted_length),
    "Copied share": lambda s: fixed(s.copied_share, ".0%"),
}

SPEEDS: dict[str, Callable[[SpeedUps], Ratio]] = {
    "End-to-end": lambda speed_up: speed_up.end_to_end,
    "Decode": lambda speed_up: speed_up.decode,
}


@dataclass(frozen=True)
class Series:
    dataset: str | None
    temperature: float
    title: str
    cells: list[CellFigures]  # by rising concurrency

    @property
    def arms(self) -> list[str]:
        """The arms that every cell has."""
        return [arm for arm in self.cells[0].arms if all(arm in c.arms for c in self.cells)]


def _title_of(figures: CellFigures, datasets: Sequence[str | None]) -> str:
    """Name a dataset by its file, with the folder only where that tells two apart."""
    name = "Built-in prompts"
    if figures.dataset:
        name = PurePath(figures.dataset).name
        if sum(PurePath(other).name == name for other in datasets if other) > 1:
            name = figures.dataset
    return f"{name}, temperature {figures.temperature:g}"


def series_of(figures: Sequence[CellFigures], datasets: Sequence[str | None]) -> list[Series]:
    groups = defaultdict(list)
    for cell in figures:
        groups[cell.dataset, cell.temperature].append(cell)
    return [
        Series(*key, _title_of(cells[0], datasets), sorted(cells, key=lambda c: c.concurrency))
        for key, cells in groups.items()
    ]


def sweep_heading(settings: SweepSettings) -> list[str]:
    lines = [f"{settings.model} at {settings.url}, max tokens {settings.max_tokens}"]
    if settings.peer_url:
        lines.append(f"Peer: {settings.peer_model} at {settings.peer_url}")
    return lines


def describe_mismatch(arm: str, mismatch: Mismatch) -> str:
    return (
        f"prompt '{mismatch.prompt}' differs at character {mismatch.character}: "
        f"plain {mismatch.expected!r}, {arm} {mismatch.got!r}"
    )


def cell_table(cell: CellFigures, settings: SweepSettings) -> Table:
    """Every figure of one cell, with an arm to a column."""
    entries = {label: _figure(label) for label in _FIGURES} | {
        f"{speed} over {base}": _speed_up(speed, base)
        for base in cell.speed_ups
        for speed in SPEEDS
    }
    rows = [[label, *(entry(cell, arm) for arm in cell.arms)] for label, entry in entries.items()]
    rows.append(["Texts against plain", *(_verdict(cell.mismatches.get(a)) for a in cell.arms)])
    remarks = [_equation(arm, equation) for arm, equation in cell.equations.items()]
    warnings: list[str] = []
    for arm, mismatches in cell.mismatches.items():
        lines = warnings if arm in cell.must_match else remarks
        lines += [describe_mismatch(arm, each) for each in mismatches[:_MISMATCHES_SHOWN]]
    title = (
        f"{_title_of(cell, settings.datasets)}, concurrency {cell.concurrency}, "
        f"requests per arm {cell.arms[PLAIN].requests}"
    )
    return Table(title, [["", *cell.arms], *rows], remarks, warnings + cell.notes)


def sweep_tables(figures: Sequence[CellFigures], settings: SweepSettings) -> Iterator[Table]:
    """One figure to a table, by concurrency and by task, with an arm to a column."""
    drafts = {label: _figure(label) for label in ("Accepted length", "Copied share")}
    by_concurrency = {
        "End-to-end tokens/s": _figure("End-to-end tokens/s"),
        "End-to-end speed-up over plain": _speed_up("End-to-end", PLAIN),
        "End-to-end speed-up over the peer": _speed_up("End-to-end", PEER),
        "End-to-end speed-up over the best fixed policy": _over_best_fixed,
        **drafts,
    }
    by_task = {f"{speed} speed-up over plain": _speed_up(speed, PLAIN) for speed in SPEEDS} | drafts
    for series in series_of(figures, settings.datasets):
        cells = {str(cell.concurrency): cell for cell in series.cells}
        yield from _grids(series.title, "Concurrency", cells, series.arms, by_concurrency)
        tasks, title = series.cells[0].tasks, f"{series.title}, concurrency 1"
        yield from _grids(title, "Task", tasks, series.arms, by_task)


def _grids(
    title: str,
    axis: str,
    rows: Mapping[str, Comparison],
    arms: Sequence[str],
    entries: Mapping[str, _Entry],
) -> Iterator[Table]:
    """Leave out what would say nothing: an empty column, or a single row."""
    for label, entry in entries.items():
        shown = [arm for arm in arms if any(entry(row, arm) != "-" for row in rows.values())]
        if shown and len(rows) > 1:
            body = [
                [name, str(row.arms[PLAIN].requests), *(entry(row, arm) for arm in shown)]
                for name, row in rows.items()
            ]
            yield Table(f"{label} by {axis.lower()}: {title}", [[axis, "Requests", *shown], *body])


def _figure(label: str) -> _Entry:
    return lambda comparison, arm: _FIGURES[label](comparison.arms[arm])


def _speed_up(speed: str, base: str) -> _Entry:
    def entry(comparison: Comparison, arm: str) -> str:
        speed_up = comparison.speed_ups.get(base, {}).get(arm)
        return _ratio(SPEEDS[speed](speed_up)) if speed_up else "-"

    return entry


def _over_best_fixed(comparison: Comparison, arm: str) -> str:
    for base, speed_ups in comparison.speed_ups.items():
        if base not in (PLAIN, PEER) and arm in speed_ups:
            return f"{_ratio(speed_ups[arm].end_to_end)} over {base}"
    return "-"


def _verdict(mismatches: list[Mismatch] | None) -> str:
    if mismatches is None:
        return "-"
    return f"{len(mismatches)} differ" if mismatches else "identical"


def _equation(arm: str, equation: Equation) -> str:
    costs = equation.costs
    line = (
        f"Rounds of {arm}: T_T {_ms(costs.target_pass_s)} ms, T_D {_ms(costs.draft_step_s)} ms, "
        f"L {costs.accepted_length:.2f}, r {costs.rollback_ratio:.2f}."
    )
    if equation.predicted_tokens_per_s is not None:
        line += (
            f" The {equation.policy} equation at gamma {equation.gamma} predicts "
            f"{fixed(equation.predicted_tokens_per_s)} decode tokens/s; "
            f"measured over predicted {fixed(equation.measured_over_predicted)}."
        )
    return line


def _ratio(ratio: Ratio) -> str:
    if ratio.value is None:
        return "-"
    interval = " ({:.2f}-{:.2f})".format(*ratio.interval_95) if ratio.interval_95 else ""
    return f"{ratio.value:.2f}x{interval}"


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"
