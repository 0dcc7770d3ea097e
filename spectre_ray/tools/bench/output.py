"""Sends a result to wherever the options ask: the terminal, JSON, Markdown and plots."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spectre_ray.tools.bench import saved, tables
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.markdown import markdown
from spectre_ray.tools.bench.render import open_stdout, say, show
from spectre_ray.tools.bench.report import Figures, figures_of
from spectre_ray.tools.bench.result import Place, Result


class Output:
    def __init__(
        self,
        outputs: Outputs,
        json: Path | None,
        markdown: Path | None,
        plots: Path | None,
        places: Sequence[Place],
    ) -> None:
        """Claims every file that the cells at `places` may need."""
        if plots:
            # matplotlib takes a second to import, which no other command should pay.
            from spectre_ray.tools.bench.plots import file_names

            outputs.claim_in("--plots", plots, file_names(places).values())
        outputs.claim("--json", json)
        outputs.claim("--markdown", markdown)
        self._outputs, self._json, self._markdown, self._plots = outputs, json, markdown, plots
        self._console = open_stdout()
        self._figures: list[Figures] = []

    def keep(self, result: Result) -> None:
        """Save the result so far, and show the cells that are new."""
        settings, shown = result.settings, len(self._figures)
        self._figures += [figures_of(cell) for cell in result.cells[shown:]]
        try:
            if self._json:
                self._outputs.write(self._json, saved.encode(result, self._figures))
        finally:
            for line in [] if shown else tables.heading(settings):
                say(self._console, line, "bold")
            for figures in self._figures[shown:]:
                show(self._console, tables.cell_table(figures, settings))

    def finish(self, result: Result) -> None:
        """Show what compares the cells, and fail if speculation changed a text."""
        settings = result.settings
        overview = list(tables.sweep_tables(self._figures, settings))
        if result.emulated:
            overview = [replace(table, title=f"{table.title} (emulated)") for table in overview]
        for table in overview:
            show(self._console, table)
        for line in tables.shortfall(result):
            say(self._console, line, "yellow")
        if self._markdown:
            cells = [tables.cell_table(figures, settings) for figures in self._figures]
            text = markdown(tables.heading(settings) + tables.shortfall(result), overview + cells)
            self._outputs.write(self._markdown, text.encode())
        if self._plots:
            from spectre_ray.tools.bench.plots import draw

            for name, picture in draw(result, self._figures):
                self._outputs.write(self._plots / name, picture)
        self._check_texts()

    def _check_texts(self) -> None:
        for cell in self._figures:
            for arm in cell.must_match:
                if changed := cell.mismatches[arm]:
                    raise BenchError(
                        f"speculation changed {len(changed)} of {cell.arms[arm].requests} texts "
                        f"at temperature {cell.temperature:g} and concurrency {cell.concurrency}; "
                        f"{tables.describe(arm, changed[0])}"
                    )
