"""`spectre simulate`."""

import logging
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from spectre_ray.cli.failing import failing_plainly
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.flags import Force
from spectre_ray.tools.bench.render import say


def simulate(
    scenario: Annotated[Path, Argument(help="A YAML file; scenarios/ has examples.")],
    trace: Annotated[
        Path | None, Option(help="Traffic for the fleet, as `spectre bench --trace` reads it.")
    ] = None,
    profile: Annotated[
        Path | None, Option(help="A file from `spectre profile`, instead of the scenario's.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write the tables, each run's JSON and a plot into this folder.")
    ] = None,
    force: Force = False,
) -> None:
    """Predict a pair's speed, or a fleet's latency and cost. Needs no weights, Ray or GPU."""
    # Here, so that the other commands start quickly.
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.emulation.costs import CostError
    from spectre_ray.tools.sim.scenario.report import report
    from spectre_ray.tools.sim.scenario.setup import Setup

    stderr = Console(stderr=True)
    logging.disable(logging.WARNING)  # a rehearsed breaker that opens is no fault
    try:
        with failing_plainly(BenchError), failing_plainly(ConfigError, CostError, about=scenario):
            setup = Setup.read(scenario, profile)
            report(setup, trace, out, force, lambda step: say(stderr, step, "dim"))
    finally:
        logging.disable(logging.NOTSET)
