"""Draws a result as SVG pictures."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from msgspec import structs

from spectre_ray.controller.policy import Policy, rollback_threshold
from spectre_ray.tools.bench.equation import costs_of, predict
from spectre_ray.tools.bench.figures import CellFigures, Comparison, Ratio
from spectre_ray.tools.bench.record import PEER, PLAIN, CellKey, Sweep, SweepCell
from spectre_ray.tools.bench.tables import SPEEDS, Series, series_of
from spectre_ray.tools.completions import decode_work
from spectre_ray.tools.measurement import ratio, summed
from spectre_ray.tools.plotting import COLOURS, TITLE_CHARS, label, styled, svg
from spectre_ray.tools.status import RoundTotals

# A marker each too, for print.
_LOOKS: dict[str, tuple[str, str]] = {
    Policy.ORDINARY: (COLOURS[0], "s"),
    Policy.PARALLEL: (COLOURS[4], "^"),
    Policy.HYBRID: (COLOURS[2], "D"),
    PEER: ("#777777", "v"),
}


def plot_names(places: Sequence[CellKey]) -> dict[tuple[str | None, float, str], str]:
    """Of each picture that these cells may get, by its dataset, temperature and kind."""
    names: dict[tuple[str | None, float, str], str] = {}
    for dataset, temperature, concurrency in places:
        stem = re.sub(r"[^\w-]+", "-", PurePath(dataset or "built-in").stem)[:48]
        for kind in ("concurrency", "tasks", f"rollback-c{concurrency}"):
            name = f"{stem}-t{temperature:g}-{kind}"
            while f"{name}.svg" in names.values():  # datasets may share a file name
                name += "_"
            names.setdefault((dataset, temperature, kind), f"{name}.svg")
    return names


@styled()
def draw_sweep(result: Sweep, figures: Sequence[CellFigures]) -> list[tuple[str, bytes]]:
    """Return each picture's file name and content."""
    names, pictures = plot_names(result.keys), []
    for series in series_of(figures, result.settings.datasets):
        title = [(result.settings.model or "") + " (emulated)" * result.emulated, series.title]
        for kind, figure in _pictures(series, result.cells):
            figure.suptitle("\n".join(label(line, TITLE_CHARS) for line in title))
            pictures.append((names[series.dataset, series.temperature, kind], svg(figure)))
    return pictures


def _pictures(series: Series, cells: Sequence[SweepCell]) -> Iterator[tuple[str, Figure]]:
    arms = [arm for arm in series.arms if arm != PLAIN]
    yield "concurrency", _by_concurrency(series.cells, arms)
    if series.cells[0].tasks:
        yield "tasks", _by_task(series.cells[0], arms)
    for cell in cells:
        in_series = (cell.dataset, cell.temperature) == (series.dataset, series.temperature)
        if in_series and (figure := _by_rollback(cell)):
            yield f"rollback-c{cell.concurrency}", figure


def _by_concurrency(cells: Sequence[CellFigures], arms: Sequence[str]) -> Figure:
    figure = Figure(figsize=(6.4, 3.8))
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=0.8, label=PLAIN)
    for arm, shift in zip(arms, _shifts(len(arms), 0.035), strict=True):
        places = [cell.concurrency * 2**shift for cell in cells]
        ratios = [cell.speed_ups[PLAIN][arm].end_to_end for cell in cells]
        values, lows, highs = _spans(ratios)
        colour, marker = _look(arm)
        axes.plot(places, values, color=colour, marker=marker, linewidth=1.3, label=label(arm))
        axes.vlines(places, lows, highs, color=colour, linewidth=1)
    axes.set_ylim(_in_view(axes.get_ylim(), cells))
    ticks = [cell.concurrency for cell in cells]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(ticks[0] / 1.25, ticks[-1] * 1.25)
    axes.set(xlabel="Concurrency", ylabel="End-to-end speed-up, 95% interval")
    axes.grid(axis="y")
    _legend(figure, axes)
    return figure


def _by_task(cell: CellFigures, arms: Sequence[str]) -> Figure:
    rows = len(cell.tasks)
    figure = Figure(figsize=(6.4, min(40, 1.6 + rows * (0.16 + 0.06 * len(arms)))))
    panels = figure.subplots(1, len(SPEEDS), sharex=True, sharey=True)
    for axes, (speed, ratio_of) in zip(panels, SPEEDS.items(), strict=True):
        axes.axvline(1, color="black", linewidth=0.8, label=PLAIN)
        for row in range(0, rows, 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.96", linewidth=0, zorder=0)
        for arm, shift in zip(arms, _shifts(len(arms), 0.75 / len(arms)), strict=True):
            places = [row + shift for row in range(rows)]
            ratios = [ratio_of(task.speed_ups[PLAIN][arm]) for task in cell.tasks.values()]
            values, lows, highs = _spans(ratios)
            colour, marker = _look(arm)
            axes.plot(values, places, marker, color=colour, label=label(arm))
            axes.hlines(places, lows, highs, color=colour, linewidth=1)
        axes.set(xlabel=f"{speed} speed-up, concurrency 1", ylim=(rows - 0.5, -0.5))
    panels[0].set_xlim(_in_view(panels[0].get_xlim(), list(cell.tasks.values())))
    panels[0].set_yticks(range(rows), [label(task) for task in cell.tasks])
    _legend(figure, panels[0])
    return figure


def _by_rollback(cell: SweepCell) -> Figure | None:
    """The paper's two throughputs against r, for each request, so that B drops out."""
    arms = Policy.ORDINARY.value, Policy.PARALLEL.value
    if not all(arm in cell.arms and arm in cell.rounds for arm in arms):
        return None
    # One set of costs for both curves, so that they cross at r*.
    costs = costs_of(summed(RoundTotals, (w.totals for arm in arms for w in cell.arms[arm])))
    gamma = cell.rounds[Policy.PARALLEL].gamma
    if not (costs and gamma):
        return None
    counted = [wave.totals or RoundTotals() for wave in cell.arms[Policy.PARALLEL]]
    rollbacks = [_point(ratio(totals.rollbacks, totals.rows)) for totals in counted]

    figure = Figure(figsize=(6.4, 4.0))
    axes = figure.subplots()
    for arm in arms:
        colour, marker = _look(arm)
        speeds = [_point(ratio(*decode_work(wave.requests))) for wave in cell.arms[arm]]
        axes.plot(rollbacks, speeds, marker, color=colour, alpha=0.8, label=f"{arm}, a wave")
        ends = [predict(arm, gamma, structs.replace(costs, rollback_ratio=r)) for r in (0, 1)]
        axes.plot((0, 1), [_point(end) for end in ends], color=colour, label=f"{arm}, predicted")
    r_star = rollback_threshold(
        gamma, costs.target_pass_s, costs.draft_step_s, costs.accepted_length
    )
    axes.axvline(
        r_star, color="black", linestyle="--", linewidth=0.8, label=f"predicted r* = {r_star:.2f}"
    )
    axes.set_title(
        f"Concurrency {cell.concurrency}, γ {gamma}, T_T {costs.target_pass_s * 1000:.1f} ms, "
        f"T_D {costs.draft_step_s * 1000:.1f} ms, L {costs.accepted_length:.2f}"
    )
    axes.set(xlabel="Rollback ratio r under parallel", ylabel="Decode tokens/s of a request")
    axes.set(xlim=(-0.02, 1.02), ylim=(0, None))
    axes.grid(axis="y")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), columnspacing=1.2)


def _spans(ratios: Sequence[Ratio]) -> tuple[list[float], list[float], list[float]]:
    values = [_point(r.value) for r in ratios]
    ends = [r.interval_95 or (value, value) for r, value in zip(ratios, values, strict=True)]
    return values, [low for low, _ in ends], [high for _, high in ends]


def _in_view(limits: tuple[float, float], rows: Sequence[Comparison]) -> tuple[float, float]:
    """An interval from two samples runs off the edge, instead of flattening every point."""
    speed_ups = [each for row in rows for each in row.speed_ups[PLAIN].values()]
    values = [ratio_of(each).value or 0 for each in speed_ups for ratio_of in SPEEDS.values()]
    return max(limits[0], 0), min(limits[1], 2 * max(1, *values))


def _shifts(count: int, step: float) -> list[float]:
    """Offsets around zero that keep the arms' intervals from hiding one another."""
    return [(index - (count - 1) / 2) * step for index in range(count)]


def _point(value: float | None) -> float:
    return float("nan") if value is None else value


def _look(arm: str) -> tuple[str, str]:
    return _LOOKS.get(arm, (COLOURS[1], "o"))
