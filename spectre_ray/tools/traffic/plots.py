"""Draws one run, or several compared, as panels stacked over one axis of time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from spectre_ray.tools.measurement import p90
from spectre_ray.tools.plotting import COLOURS, TITLE_CHARS, label, styled, svg
from spectre_ray.tools.traffic.figures import ScoredRun, Timeline, over_time, step_width_s
from spectre_ray.tools.traffic.record import Outcome
from spectre_ray.tools.traffic.tables import describe_traffic, titled

TRAFFIC_PLOT = "traffic.svg"

_MOST_DOTS = 1500
_LATENCIES = {"first_token_s": "Time to first token", "per_token_s": "Time per token"}
# Tol's muted colours, which suit colour-blind readers too.
_MODEL_COLOURS = "#332288", "#DDAA33", "#44AA99", "#AA4499", "#88CCEE"


@styled()
def draw_traffic(columns: Sequence[ScoredRun]) -> bytes:
    watched = [column for column in columns if column.figures.replica_seconds is not None]
    count = 3 + len(watched) + bool(watched)
    figure = Figure(figsize=(8.4, 0.9 + 1.3 * count))
    panels = list(figure.subplots(count, sharex=True))
    _service(panels[:3], columns)
    if watched:
        _fleet(panels[3:], columns, watched)
    for axes in panels:
        axes.grid(axis="y")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1.1), fontsize=8, labelspacing=0.2)
    panels[-1].set(xlabel="Seconds", xlim=(0, max(each.run.elapsed_s for each in columns) or 1))
    traffic = label(describe_traffic(columns[-1].run.settings.traffic), TITLE_CHARS * 3 // 2)
    figure.suptitle(f"{titled('Fleet traffic', columns)}\n{traffic}")
    return svg(figure)


def _service(panels: Sequence[Axes], columns: Sequence[ScoredRun]) -> None:
    goodput, latencies = panels[0], dict(zip(_LATENCIES, panels[1:], strict=True))
    width_s = step_width_s([column.run for column in columns])
    for index, column in enumerate(columns):
        steps, requests = over_time(column.run, width_s), column.run.requests
        edges, line = np.arange(len(steps) + 1) * width_s, _line(index, column)
        if column is columns[-1]:
            rates = [step.arrivals_per_s for step in steps]
            goodput.stairs(rates, edges, fill=True, color="0.87", label="arrivals")
        goodput.stairs([step.service.goodput_per_s or 0 for step in steps], edges, **line)
        if failed := [r.at_s for r in requests if r.outcome not in (Outcome.OK, Outcome.CUT)]:
            shown, name = failed[:: 1 + len(failed) // _MOST_DOTS], f"{len(failed)} failed"
            goodput.plot(shown, [0] * len(shown), "x", color=COLOURS[index], label=name)
        for field, axes in latencies.items():
            axes.stairs([p90(getattr(s.service, field)) or np.nan for s in steps], edges, **line)
            if len(requests) <= _MOST_DOTS:
                dots = [r.at_s for r in requests], [getattr(r, field) or np.nan for r in requests]
                axes.plot(*dots, ".", color=COLOURS[index], alpha=0.35, markeredgewidth=0)
    goodput.set(title=f"Arrivals and goodput, in steps of {width_s:g} s", ylabel="Requests/s")
    for field, axes in latencies.items():
        target_s = getattr(columns[-1].run.settings.target, field)
        axes.axhline(target_s, color="black", ls="--", lw=0.9, label=f"target, {target_s:g} s")
        axes.set(title=f"{_LATENCIES[field]}: a line for p90", ylabel="Seconds", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()


def _fleet(panels: Sequence[Axes], columns: Sequence[ScoredRun], seen: list[ScoredRun]) -> None:
    """The costliest models have a colour each, and the same one in every run."""
    seconds = sum((Counter(each.figures.replica_seconds_by_model) for each in seen), Counter[str]())
    colours = dict(zip((name for name, _ in seconds.most_common()), _MODEL_COLOURS, strict=False))
    for axes, column in zip(panels, seen, strict=False):
        timeline = Timeline(column.run)
        floor, edges = np.zeros(len(timeline.states)), timeline.edges_s
        layers = [(label(m), colour, timeline.replicas.get(m, 0)) for m, colour in colours.items()]
        if rest := [timeline.replicas.get(model, 0) for model in seconds if model not in colours]:
            layers.append((f"{len(rest)} more", "0.6", sum(rest)))
        for name, colour, counts in layers:
            axes.stairs(floor + counts, edges, baseline=floor, fill=True, color=colour, label=name)
            floor = floor + counts
        for number, gap in enumerate(column.run.gaps):
            axes.axvspan(*gap, fc="white", ec="0.6", hatch="///", label="no status" * (not number))
        axes.sharey(panels[0])
        axes.set(title=label(column.name, TITLE_CHARS), ylabel="Replicas")
        panels[-1].stairs(timeline.pairings, edges, **_line(columns.index(column), column))
    panels[-1].set(title="Drafters lent to targets", ylabel="Pairings", ylim=(-0.1, None))
    for axes in panels:
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def _line(index: int, column: ScoredRun) -> dict[str, Any]:
    """Earlier runs are wider, so that they show under a later one that agrees."""
    look = {"color": COLOURS[index], "linewidth": max(0.8, 1.9 - 0.5 * index), "zorder": 3}
    return look | {"baseline": None, "label": label(column.name)}
