"""Draws a sweep as SVG pictures."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure
from msgspec import structs

from spectre_ray.controller.policy import rollback_threshold
from spectre_ray.speculation.ledger import Totals
from spectre_ray.tools.bench.equation import costs_of, predict
from spectre_ray.tools.bench.figures import SPEEDS, CellFigures, Comparison
from spectre_ray.tools.bench.record import PEER, PLAIN, CellKey, Sweep, SweepCell
from spectre_ray.tools.bench.tables import series_of
from spectre_ray.tools.completions import decode_work
from spectre_ray.tools.measurement import ratio, summed
from spectre_ray.tools.plotting import COLOURS, TITLE_CHARS, label, styled, svg

# A marker each too, for print.
_LOOKS = {
    "ordinary": (COLOURS[0], "s"),
    "parallel": (COLOURS[4], "^"),
    "hybrid": (COLOURS[2], "D"),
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
def draw_sweep(sweep: Sweep, figures: Sequence[CellFigures]) -> dict[str, bytes]:
    """Each picture, by its file's name."""
    names, pictures = plot_names([cell.key for cell in sweep.cells]), {}
    for title, series in series_of(figures, sweep).items():
        heading = [label(line, TITLE_CHARS) for line in (sweep.settings.model or "", title)]
        for kind, figure in _pictures(series, sweep.cells):
            figure.suptitle("\n".join(heading))
            entries = figure.axes[0].get_legend_handles_labels()
            figure.legend(*entries, loc="outside lower center", ncols=3)
            pictures[names[series[0].dataset, series[0].temperature, kind]] = svg(figure)
    return pictures


def _pictures(series: list[CellFigures], cells: list[SweepCell]) -> Iterator[tuple[str, Figure]]:
    first, rows = series[0], {str(cell.concurrency): cell for cell in series}
    yield "concurrency", _speed_ups(rows, "Concurrency", ["end_to_end"], line="-", slant=0)
    if first.tasks:
        yield "tasks", _speed_ups(first.tasks, "Task, at concurrency 1", [*SPEEDS], "", slant=90)
    for cell in cells:
        if cell.key[:2] == (first.dataset, first.temperature) and (figure := _by_rollback(cell)):
            yield f"rollback-c{cell.concurrency}", figure


def _speed_ups(
    rows: Mapping[str, Comparison], axis: str, speeds: Sequence[str], line: str, slant: int
) -> Figure:
    """Over plain and with their intervals, in a panel for each speed."""
    arms = list(next(iter(rows.values())).speed_ups[PLAIN])
    figure = Figure(figsize=(np.clip(len(rows) / 2, 6.4, 40), 1.6 + 2.2 * len(speeds)))
    panels = figure.subplots(len(speeds), sharex=True, squeeze=False).flat
    for axes, speed in zip(panels, speeds, strict=True):
        axes.axhline(1, color="black", linewidth=0.8, label=PLAIN)
        highest = 1.0
        for index, arm in enumerate(arms):
            places = np.arange(len(rows)) + 0.1 * (index - (len(arms) - 1) / 2)
            ratios = [row.speed_up(PLAIN, arm, speed) for row in rows.values()]
            values = [each.value or np.nan for each in ratios]
            lows, highs = np.transpose([each.interval_95 or (np.nan, np.nan) for each in ratios])
            colour, marker = _LOOKS.get(arm, (COLOURS[1], "o"))
            axes.plot(places, values, marker + line, color=colour, label=label(arm))
            axes.vlines(places, lows, highs, color=colour, linewidth=1)
            highest = max(highest, *values)
        # An interval from two samples runs off the edge, instead of flattening every point.
        low, high = np.clip(axes.get_ylim(), 0, 2 * highest)
        axes.set(ylabel=f"{SPEEDS[speed]} speed-up", ylim=(low, high))
        axes.grid(axis="y")
    axes.set_xticks(range(len(rows)), map(label, rows), rotation=slant)
    axes.set(xlabel=f"{axis}; bars are 95% intervals", xlim=(-0.5, len(rows) - 0.5))
    return figure


def _by_rollback(cell: SweepCell) -> Figure | None:
    """The paper's two throughputs against r, for each request, so that B drops out."""
    arms = "ordinary", "parallel"
    if not all(arm in cell.arms and arm in cell.rounds for arm in arms):
        return None
    # One set of costs for both curves, so that they cross at r*.
    costs = costs_of(summed(Totals, (wave.totals for arm in arms for wave in cell.arms[arm])))
    if not (costs and (gamma := cell.rounds["parallel"].gamma)):
        return None
    counted = [wave.totals or Totals() for wave in cell.arms["parallel"]]
    rollbacks = np.array([ratio(totals.rollbacks, totals.rows) for totals in counted], float)

    axes = (figure := Figure(figsize=(6.4, 4.0))).subplots()
    for arm in arms:
        colour, marker = _LOOKS[arm]
        speeds = np.array([ratio(*decode_work(wave.requests)) for wave in cell.arms[arm]], float)
        axes.plot(rollbacks, speeds, marker, color=colour, alpha=0.8, label=f"{arm}, a wave")
        ends = [predict(arm, gamma, structs.replace(costs, rollback_ratio=r)) for r in (0, 1)]
        axes.plot((0, 1), np.array(ends, float), color=colour, label=f"{arm}, predicted")
    pass_s, step_s, length = costs.target_pass_s, costs.draft_step_s, costs.accepted_length
    r_star = rollback_threshold(gamma, pass_s, step_s, length)
    axes.axvline(r_star, color="black", ls="--", lw=0.8, label=f"predicted r* = {r_star:.2f}")
    axes.set_title(
        f"Concurrency {cell.concurrency}, γ {gamma}, T_T {pass_s * 1000:.1f} ms, "
        f"T_D {step_s * 1000:.1f} ms, L {length:.2f}"
    )
    axes.set(xlabel="Rollback ratio r under parallel", ylabel="Decode tokens/s of a request")
    axes.set(xlim=(-0.02, 1.02), ylim=(0, None))
    axes.grid(axis="y")
    return figure
