"""Groups the cells that differ only in concurrency, which share a table and a plot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from spectre_ray.tools.bench.report import Figures


@dataclass(frozen=True)
class Series:
    dataset: str | None
    temperature: float
    title: str
    cells: list[Figures]  # by rising concurrency

    @property
    def arms(self) -> list[str]:
        """The arms that every cell has."""
        return [arm for arm in self.cells[0].arms if all(arm in c.arms for c in self.cells)]


def title_of(figures: Figures, datasets: Sequence[str | None]) -> str:
    """Name a dataset by its file, with the folder only where that tells two apart."""
    name = "Built-in prompts"
    if figures.dataset:
        name = PurePath(figures.dataset).name
        if sum(PurePath(other).name == name for other in datasets if other) > 1:
            name = figures.dataset
    return f"{name}, temperature {figures.temperature:g}"


def series_of(figures: Sequence[Figures], datasets: Sequence[str | None]) -> list[Series]:
    groups = defaultdict(list)
    for cell in figures:
        groups[cell.dataset, cell.temperature].append(cell)
    return [
        Series(*key, title_of(cells[0], datasets), sorted(cells, key=lambda c: c.concurrency))
        for key, cells in groups.items()
    ]
