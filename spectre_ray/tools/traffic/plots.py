"""Draws one run, or several compared, as panels stacked over one axis of time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from spectre_ray.tools.plotting import COLOURS, TITLE_CHARS, label, styled, svg
from spectre_ray.tools.report import significant
from spectre_ray.tools.traffic.figures import (
    ScoredRun,
    TimeStep,
    gaps,
    over_time,
    spans,
    step_width_s,
)
from spectre_ray.tools.traffic.record import Outcome, ReplicaCounts, TrafficRun
from spectre_ray.tools.traffic.tables import describe_traffic, titled

TRAFFIC_PLOT = "traffic.svg"

_MOST_DOTS = 1500
_NAME_CHARS = 28

# Tol's muted colours, which suit colour-blind readers too.
_MODEL_COLOURS = "#332288", "#DDAA33", "#44AA99", "#AA4499", "#88CCEE"
_REST_COLOUR = "#999999"
_BESIDE: dict[str, Any] = {
    "loc": "upper left",
    "bbox_to_anchor": (1.01, 1),
    "borderaxespad": 0,
    "fontsize": 8,
    "labelspacing": 0.25,
}
_LATENCIES = {"first_token_s": "Time to first token", "per_token_s": "Time per token"}

_Group = tuple[str, str, set[str]]  # a name, a colour and the models it stands for


@styled()
def draw_traffic(columns: Sequence[ScoredRun]) -> bytes:
    runs = [column.run for column in columns]
    width_s = step_width_s(runs)
    series = [over_time(run, width_s) for run in runs]
    watched = [column for column in columns if column.figures.replica_seconds is not None]
    heights = [1.5, 1.35, 1.35, *[1.1] * len(watched), *[0.9] * bool(watched)]
    figure = Figure(figsize=(8.4, 0.9 + sum(heights)))
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)

    _goodput(panels[0], columns, series)
    for axes, field in zip(panels[1:], _LATENCIES, strict=False):
        _latency(axes, field, columns, series)
    groups = _groups(watched)
    for axes, column in zip(panels[3:], watched, strict=False):
        _replicas(axes, column, groups)
    if watched:
        _pairings(panels[-1], columns)
        most = max(axes.dataLim.ymax for axes in panels[3:-1])
        for axes in panels[3:-1]:
            axes.set_ylim(0, max(1, most) * 1.1)
    for axes in panels:
        axes.grid(axis="y")
    panels[-1].set(xlabel="Seconds", xlim=(0, max(run.elapsed_s for run in runs) or 1))
    figure.align_ylabels()
    title = titled("Fleet traffic", columns)
    traffic = label(describe_traffic(runs[-1].settings.traffic), TITLE_CHARS * 3 // 2)
    figure.suptitle(f"{title}\n{traffic}")
    return svg(figure)


def _goodput(axes: Axes, columns: Sequence[ScoredRun], series: Sequence[list[TimeStep]]) -> None:
    offered = max(series, key=lambda steps: sum(i.service.requests for i in steps))
    rates = [step.arrivals_per_s for step in offered]
    handles = [axes.stairs(rates, _edges(offered), fill=True, color="0.87")]
    for index, steps in enumerate(series):
        good = [step.service.goodput_per_s or 0 for step in steps]
        handles.append(axes.stairs(good, _edges(steps), baseline=None, **_line(index)))
    _legend(axes, handles, ["arrivals", *(label(column.name, _NAME_CHARS) for column in columns)])
    _name(axes, f"Arrivals and goodput, in steps of {offered[0].width_s:g} s", "Requests/s")


def _latency(
    axes: Axes, field: str, columns: Sequence[ScoredRun], series: Sequence[list[TimeStep]]
) -> None:
    target = getattr(columns[-1].run.settings.target, field)
    handles = [axes.axhline(target, color="black", linestyle="--", linewidth=0.9)]
    names = [f"target, {target:g} s"]
    seen = [target]
    for index, (column, steps) in enumerate(zip(columns, series, strict=True)):
        colour, requests = COLOURS[index], column.run.requests
        spreads = [getattr(step.service, field) for step in steps]
        highs = [spread.p90 if spread and spread.p90 > 0 else math.nan for spread in spreads]
        axes.stairs(highs, _edges(steps), baseline=None, **_line(index))
        seen += [high for high in highs if high > 0]
        if len(requests) <= _MOST_DOTS:
            dots = [(r.at_s, value) for r in requests if (value := getattr(r, field) or 0) > 0]
            faint: dict[str, Any] = {"alpha": 0.35, "markersize": 6, "markeredgewidth": 0}
            axes.plot(*zip(*dots, strict=True), ".", color=colour, **faint)
            seen += [value for _, value in dots]
        failed = [r.at_s for r in requests if r.outcome not in (Outcome.OK, Outcome.CUT)]
        if failed and field == "first_token_s":
            shown = failed[:: math.ceil(len(failed) / _MOST_DOTS)]
            top, along = [0.96 - 0.06 * index] * len(shown), axes.get_xaxis_transform()
            handles += axes.plot(shown, top, "x", color=colour, markersize=3.5, transform=along)
            names.append(f"{len(failed)} failed")
    headroom = (max(seen) / min(seen)) ** (0.07 * (len(names) - 1))  # for the rows of crosses
    axes.set(yscale="log", ylim=(min(seen) / 1.4, max(seen) * 1.4 * headroom))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(seen) < 40 * min(seen) else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.minorticks_off()
    _legend(axes, handles, names)
    dotted = any(len(column.run.requests) <= _MOST_DOTS for column in columns)
    _name(axes, f"{_LATENCIES[field]}, by arrival: p90{', and each request' * dotted}", "Seconds")


def _replicas(axes: Axes, column: ScoredRun, groups: Sequence[_Group]) -> None:
    run, floor = column.run, np.zeros(len(_span_edges(column.run)) - 1)
    handles, names = [], []
    for name, colour, models in groups:
        running = _counts(run, models, lambda replicas: replicas.running)
        changing = _counts(run, models, lambda replicas: replicas.starting + replicas.stopping)
        for counts, alpha in ((running, 0.85), (changing, 0.3)):
            look: dict[str, Any] = {"fill": True, "color": colour, "alpha": alpha, "linewidth": 0}
            axes.stairs(floor + counts, _span_edges(run), baseline=floor, **look)
            floor = floor + counts
        handles.append(Patch(color=colour, alpha=0.85, linewidth=0))
        names.append(label(name, _NAME_CHARS))
    for start_s, end_s in gaps(run):
        axes.axvspan(start_s, end_s, facecolor="white", edgecolor="0.6", hatch="///", linewidth=0)
    if gaps(run):
        handles.append(Patch(facecolor="white", edgecolor="0.6", hatch="///", linewidth=0))
        names.append("no status")
    _legend(axes, handles, names)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    spent = f"{significant(column.figures.replica_seconds)} replica-seconds"
    _name(axes, f"{label(column.name)}: {spent}; pale while starting or stopping", "Replicas")


def _pairings(axes: Axes, columns: Sequence[ScoredRun]) -> None:
    handles, names, most = [], [], 1
    for index, column in enumerate(columns):
        if counts := [s.pairing_count for _, _, s in spans(column.run)]:
            edges = _span_edges(column.run)
            handles.append(axes.stairs(counts, edges, baseline=None, **_line(index)))
            names.append(label(column.name, _NAME_CHARS))
            most = max(most, *counts)
    axes.set_ylim(-0.1 * most, 1.15 * most)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    _legend(axes, handles, names)
    _name(axes, "Drafters lent to targets", "Pairings")


def _groups(columns: Sequence[ScoredRun]) -> list[_Group]:
    """The costliest models have a colour each, and the same one in every run."""
    seconds: Counter[str] = Counter()
    for column in columns:
        seconds.update(column.figures.replica_seconds_by_model)
    models = [model for model, _ in seconds.most_common()]
    groups = [(name, colour, {name}) for name, colour in zip(models, _MODEL_COLOURS, strict=False)]
    if rest := models[len(groups) :]:
        groups.append((f"{len(rest)} more" if rest[1:] else rest[0], _REST_COLOUR, set(rest)))
    return groups


def _counts(run: TrafficRun, models: set[str], count: Callable[[ReplicaCounts], int]) -> list[int]:
    return [
        sum(count(replicas) for name, replicas in (snapshot.models or {}).items() if name in models)
        for _, _, snapshot in spans(run)
    ]


def _edges(steps: Sequence[TimeStep]) -> list[float]:
    return [0.0, *(step.at_s + step.width_s for step in steps)]


def _span_edges(run: TrafficRun) -> list[float]:
    return [0.0, *(end_s for _, end_s, _ in spans(run))]


def _line(index: int) -> dict[str, Any]:
    """Earlier runs are wider, so that they show under a later one that agrees."""
    return {"color": COLOURS[index], "linewidth": max(0.8, 1.9 - 0.5 * index), "zorder": 3}


def _legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    # Some versions of matplotlib leave out a name that starts with an underscore.
    legend = axes.legend(handles, ["-"] * len(names), **_BESIDE)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _name(axes: Axes, title: str, unit: str) -> None:
    axes.set_title(title, loc="left", pad=4)
    axes.set_ylabel(unit)
