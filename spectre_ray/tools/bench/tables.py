"""Lays out a sweep's figures as tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from spectre_ray.tools.bench.equation import Equation
from spectre_ray.tools.bench.figures import SPEEDS, CellFigures, Comparison, Ratio
from spectre_ray.tools.bench.record import PEER, PLAIN, Sweep, SweepSettings
from spectre_ray.tools.measurement import grouped
from spectre_ray.tools.report import Table, fixed, side_by_side

_MISMATCHES_SHOWN = 3
_BEST = "the best fixed policy"
_DRAFTS = "Accepted length", "Copied share"
_BY_CONCURRENCY = "End-to-end tokens/s", *(f"End-to-end over {b}" for b in (PLAIN, PEER, _BEST))
_BY_TASK = "End-to-end over plain", "Decode over plain"


def sweep_heading(settings: SweepSettings) -> Iterator[str]:
    yield f"{settings.model} at {settings.url}, max tokens {settings.max_tokens}"
    if settings.peer_url:
        yield f"Peer: {settings.peer_model} at {settings.peer_url}"


def series_of(figures: Sequence[CellFigures], sweep: Sweep) -> dict[str, list[CellFigures]]:
    """The cells of each dataset and temperature, by their title, in rising concurrency."""
    rising = sorted(figures, key=lambda cell: cell.concurrency)
    return grouped(rising, lambda cell: _title(cell, sweep) + " (emulated)" * sweep.emulated)


def cell_table(cell: CellFigures, sweep: Sweep) -> Table:
    """Every figure of one cell, with an arm to a column."""
    columns = {arm: _entries(cell, arm) | {"Texts against plain": "-"} for arm in cell.arms}
    remarks = [_equation(arm, equation) for arm, equation in cell.equations.items()]
    warnings: list[str] = []
    for arm, changed in cell.mismatches.items():
        columns[arm]["Texts against plain"] = f"{len(changed)} differ" if changed else "identical"
        lines = warnings if arm in cell.must_match else remarks
        lines += [each.describe(arm) for each in changed[:_MISMATCHES_SHOWN]]
    size = f"concurrency {cell.concurrency}, requests per arm {cell.arms[PLAIN].requests}"
    title = f"{_title(cell, sweep)}, {size}"
    return Table(title, side_by_side(columns), remarks, warnings + cell.notes)


def sweep_tables(figures: Sequence[CellFigures], sweep: Sweep) -> Iterator[Table]:
    """One figure to a table, by concurrency and by task, with an arm to a column."""
    for title, cells in series_of(figures, sweep).items():
        rows = {str(cell.concurrency): cell for cell in cells}
        yield from _grids(title, "Concurrency", rows, _BY_CONCURRENCY + _DRAFTS)
        yield from _grids(f"{title}, concurrency 1", "Task", cells[0].tasks, _BY_TASK + _DRAFTS)


def _grids(
    title: str, axis: str, rows: Mapping[str, Comparison], labels: Sequence[str]
) -> Iterator[Table]:
    """Leaves out what would say nothing: an empty column, or a single row."""
    entries = {(name, arm): _entries(row, arm) for name, row in rows.items() for arm in row.arms}
    for label in labels:
        texts = {key: each[label] for key, each in entries.items() if each.get(label, "-") != "-"}
        if len(rows) > 1 and (arms := dict.fromkeys(arm for _, arm in texts)):
            body = [
                [name, str(row.arms[PLAIN].requests), *(texts.get((name, a), "-") for a in arms)]
                for name, row in rows.items()
            ]
            yield Table(f"{label} by {axis.lower()}: {title}", [[axis, "Requests", *arms], *body])


def _entries(figures: Comparison, arm: str) -> dict[str, str]:
    """All that a table may show of an arm, by its label."""
    summary, gaps = figures.arms[arm], figures.arms[arm].inter_token_s
    entries = {
        "End-to-end tokens/s": fixed(summary.end_to_end_tokens_per_s),
        "Decode tokens/s": fixed(summary.decode_tokens_per_s),
        "Prefill tokens/s": fixed(summary.prefill_tokens_per_s),
        "First token p50, ms": _ms(summary.ttft_s.p50 if summary.ttft_s else None),
        "Inter-token p50, ms": _ms(gaps.p50 if gaps else None),
        "Inter-token p90, ms": _ms(gaps.p90 if gaps else None),
        "Inter-token p99, ms": _ms(gaps.p99 if gaps else None),
        "Longest gap, ms": _ms(summary.longest_gap_s),
        "Tokens generated": str(summary.completion_tokens),
        "Accepted length": fixed(summary.accepted_length),
        "Copied share": fixed(summary.copied_share, ".0%"),
    }
    for base in figures.speed_ups:
        over, which = (_BEST, f" over {base}") if base == figures.best_fixed else (base, "")
        for speed, name in SPEEDS.items():
            entries[f"{name} over {over}"] = _ratio(figures.speed_up(base, arm, speed), which)
    return entries


def _title(cell: CellFigures, sweep: Sweep) -> str:
    """Names a dataset by its file, with the folder only where that tells two apart."""
    name = PurePath(cell.dataset or "Built-in prompts").name
    is_shared = sum(PurePath(each or "").name == name for each in sweep.settings.datasets) > 1
    return f"{cell.dataset if is_shared else name}, temperature {cell.temperature:g}"


def _equation(arm: str, equation: Equation) -> str:
    costs = equation.costs
    line = (
        f"Rounds of {arm}: target pass {_ms(costs.target_pass_s)} ms, "
        f"draft step {_ms(costs.draft_step_s)} ms, accepted length {costs.accepted_length:.2f}, "
        f"rollback ratio {costs.rollback_ratio:.2f}."
    )
    if equation.predicted_tokens_per_s is not None:
        line += (
            f" The {equation.policy} equation at gamma {equation.gamma} predicts "
            f"{fixed(equation.predicted_tokens_per_s)} decode tokens/s; "
            f"measured over predicted {fixed(equation.measured_over_predicted)}."
        )
    return line


def _ratio(ratio: Ratio, remark: str) -> str:
    interval = " ({:.2f}-{:.2f})".format(*ratio.interval_95) if ratio.interval_95 else ""
    return "-" if ratio.value is None else f"{ratio.value:.2f}x{interval}{remark}"


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"
