"""A study's findings as tables and a plot."""

from collections.abc import Collection, Sequence
from itertools import chain, cycle

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from spectre_ray.tools.plotting import COLOURS, TITLE_CHARS, label, styled, svg
from spectre_ray.tools.report import Table
from spectre_ray.tools.study.schema import WHOLE_FLEET
from spectre_ray.tools.study.verdict import Mean, Standing, best_of_each_arm, verdict

_MARKERS = "osD^v"


def study_tables(
    standings: Sequence[Standing], groups: Collection[str], warnings: list[str]
) -> list[Table]:
    first, unit, best = standings[0], standings[0].unit.name, best_of_each_arm(standings)
    every = [["Arm", "Holds", *(f"{g}: {figure}" for g in groups for figure in ("good", unit))]]
    for each in standings:
        pairs = ((each.good(g).spelt(as_share=True), each.cost(g).spelt()) for g in groups)
        every.append([each.title, _holds(each), *chain(*pairs)])
    against = [["Arm", "Holds", *groups]]
    for each in best[1:]:
        if not (best[0].fault or each.fault):
            ratios = (best[0].over(each, group) for group in groups)
            against.append([each.title, _holds(each), *(r.spelt() if r else "-" for r in ratios)])

    remarks = ["Ranges are 95% intervals of the mean."] * (len(first.costs()) > 1)
    tables = [Table(f"Every setting ({_basis(first)})", every, remarks, warnings)]
    if against[1:]:
        title = f"The {unit} of {best[0].title}, over those of each other arm at its best setting"
        tables.append(Table(title, against))
    tables[-1].remarks.extend(verdict(best))
    return tables


@styled()
def draw_study(standings: Sequence[Standing], groups: Collection[str]) -> bytes:
    """The good share against the cost, in a panel for each group. An arm's settings are joined."""
    first, arms = standings[0], dict.fromkeys(each.arm for each in standings)
    figure = Figure(figsize=(max(6.0, 4.2 * len(groups)), 3.8))
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, group in zip(panels, groups, strict=True):
        for arm, colour, marker in zip(arms, cycle(COLOURS), cycle(_MARKERS), strict=False):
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
    seeds = len(standing.costs())
    return f"{standing.scores[0].basis}, {seeds} seed{'s' * (seeds > 1)}"


def _reaches(means: Sequence[Mean]) -> list[list[float]]:
    """Below each value, and above it."""
    return [[abs((m.interval or 2 * [m.value])[end] - m.value) for m in means] for end in (0, 1)]
