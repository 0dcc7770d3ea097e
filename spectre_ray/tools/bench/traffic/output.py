"""Sends the report on one run, or on several compared, to the terminal, Markdown and a plot."""

from collections.abc import Sequence
from pathlib import Path

from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.markdown import markdown
from spectre_ray.tools.bench.render import open_stdout, say, show
from spectre_ray.tools.bench.traffic.comparison import compare
from spectre_ray.tools.bench.traffic.result import Run
from spectre_ray.tools.bench.traffic.tables import heading, tables

PLOT_NAME = "traffic.svg"


def report(
    runs: Sequence[Run], outputs: Outputs, markdown_path: Path | None, plots: Path | None
) -> None:
    """The first run is the base of the ratios, and the last gives the target and prices."""
    columns, console = compare(runs), open_stdout()
    lines, content = heading(columns), tables(columns)
    for line in lines:
        say(console, line, "bold")
    for table in content:
        show(console, table)
    if markdown_path:
        outputs.write(markdown_path, markdown(lines, content).encode())
    if plots:
        # matplotlib takes a second to import, which no other command should pay.
        from spectre_ray.tools.bench.traffic.plots import draw

        outputs.write(plots / PLOT_NAME, draw(columns))
