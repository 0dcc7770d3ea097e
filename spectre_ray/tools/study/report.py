"""A study's findings as tables and a plot."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from spectre_ray.tools.bench.picture import TITLE_CHARS, label, styled, svg
from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.study.schema import WHOLE_FLEET
from spectre_ray.tools.study.verdict import Mean, Standing, best_of_each_arm, verdict

_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MARKERS = "osD^v"


def tables(standings: Sequence[Standing], warnings: list[str]) -> list[Table]:
    first, unit = standings[0], standings[0].unit.name
    groups, best = list(first.scores), best_of_each_arm(standings)
    columns = [f"{group}: {figure}" for group in groups for figure in ("good", unit)]
    every = Table(
        f"Every setting ({_basis(first)})",
        ["Arm", "Holds", *columns],
        [
            [each.title, _holds(each)]
            + [t for g in groups for t in (each.good(g).spelt(as_share=True), each.cost(g).spelt())]
            for each in standings
        ],
        ["Ranges are 95% intervals of the mean."] * (len(first.costs()) > 1),
        warnings,
    )
    against = Table(
        f"The {unit} of {best[0].title}, over those of each other arm at its best setting",
        ["Arm", "Holds", *groups],
        [
            [each.title, _holds(each)]
            + [ratio.spelt() if (ratio := best[0].over(each, g)) else "-" for g in groups]
            for each in best[1:]
            if not (best[0].fault or each.fault)
        ],
        list(verdict(best)),
    )
    if against.rows:
        return [every, against]
    return [replace(every, remarks=every.remarks + against.remarks)]


def plot(standings: Sequence[Standing]) -> bytes:
    """The good share against the cost, in a panel for each group. An arm's settings are joined."""
    first, arms = standings[0], dict.fromkeys(each.arm for each in standings)
    with styled():
        figure = Figure(figsize=(max(6.0, 4.2 * len(first.scores)), 3.8))
        panels = figure.subplots(1, len(first.scores), squeeze=False)[0]
        for axes, group in zip(panels, first.scores, strict=True):
            for arm, colour, marker in zip(arms, cycle(_COLOURS), cycle(_MARKERS), strict=False):
                points = sorted((s.cost(group), s.good(group)) for s in standings if s.arm == arm)
                costs, shares = zip(*points, strict=True)
                axes.errorbar(
                    *([mean.value for mean in means] for means in (costs, shares)),
                    xerr=_reaches(costs),
                    yerr=_reaches(shares),
                    color=colour,
                    marker=marker,
                    linewidth=1,
                )
            if group == WHOLE_FLEET:
                axes.axhline(first.target_share, color="0.5", linestyle="--", linewidth=1)
            axes.set(title=label(group), xlabel=first.unit.name, ylabel="Good requests")
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.set_ylim(top=min(axes.get_ylim()[1], 1.003))
            axes.grid()
        failed = {each.arm for each in standings if each.fault}
        names = [label(arm) + " (policy failed)" * (arm in failed) for arm in arms]
        figure.legend(panels[0].containers, names, loc="outside lower center", ncols=4)
        figure.suptitle(label(f"What each arm gives and costs ({_basis(first)})", TITLE_CHARS))
        return svg(figure)


def _holds(standing: Standing) -> str:
    return "policy failed" if standing.fault else "yes" if standing.holds else "no"


def _basis(standing: Standing) -> str:
    scores = standing.scores[WHOLE_FLEET]
    return f"{scores[0].basis}, {len(scores)} seed{'s' * (len(scores) > 1)}"


def _reaches(means: Sequence[Mean]) -> list[list[float]]:
    """Below each value, and above it."""
    return [[abs((m.interval or 2 * [m.value])[end] - m.value) for m in means] for end in (0, 1)]
