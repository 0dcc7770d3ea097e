"""`spectre study`."""

import logging
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Exit, Option

from spectre_ray.cli.failing import failing_plainly
from spectre_ray.cli.fleet_client import DEFAULT_URL
from spectre_ray.tools.bench.client import root_url
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.flags import ApiKeyEnv, Force
from spectre_ray.tools.bench.options import read_keys
from spectre_ray.tools.bench.render import open_stdout, say
from spectre_ray.tools.bench.traffic.command import INTERRUPTED

_DASHBOARD = "http://127.0.0.1:8265"


def study(
    file: Annotated[Path, Argument(help="A YAML file; studies/ has examples.")],
    trace: Annotated[
        Path | None, Option(help="The traffic, as `spectre bench --trace` reads it.")
    ] = None,
    profile: Annotated[
        Path | None, Option(help="Costs from `spectre profile`, to simulate real models with.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write a CSV, a plot, the report and each run into this folder.")
    ] = None,
    force: Force = False,
    live: Annotated[
        bool, Option("--live", help="Use a running fleet. Every run restarts all its models.")
    ] = False,
    url: Annotated[
        str | None, Option(help="With --live, the fleet's address.", show_default=DEFAULT_URL)
    ] = None,
    address: Annotated[
        str | None, Option(help="With --live, its Ray dashboard.", show_default=_DASHBOARD)
    ] = None,
    api_key_env: ApiKeyEnv = None,
) -> None:
    """Compare settings of a fleet over several seeds, in the simulator or on a running fleet."""
    # Here, so that the other commands start quickly.
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.deployments.applying import Cluster
    from spectre_ray.emulation.costs import CostError
    from spectre_ray.tools.study.design import Design
    from spectre_ray.tools.study.live import LiveFleet
    from spectre_ray.tools.study.run import Results, Stage, conduct
    from spectre_ray.tools.study.simulated import Simulation

    def announce(step: str) -> None:
        say(Console(stderr=True), step, "dim")

    with ExitStack() as stack:
        stack.enter_context(failing_plainly(BenchError))
        stack.enter_context(failing_plainly(ConfigError, CostError, about=file))
        if live and profile:
            raise BenchError("--profile is for a simulation; drop it, or drop --live")
        if not live and (url or address or api_key_env):
            raise BenchError("--url, --address and --api-key-env need --live")
        design = Design.read(file, trace)
        results = Results(design, out, [profile] if profile else [], force)
        # As Ctrl-C does, so that an evicted pod or a closed terminal still puts the fleet back.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        stage: Stage
        if live:
            base, key = root_url(url or DEFAULT_URL, "--url"), read_keys(api_key_env, False).api
            stage = fleet = LiveFleet(design, Cluster(address or _DASHBOARD), base, key)
            stack.enter_context(fleet.borrowed(announce))
        else:
            stage = Simulation(design, profile)
            logging.disable(logging.WARNING)  # a rehearsed breaker that opens is no fault
            stack.callback(logging.disable, logging.NOTSET)
        stack.callback(results.report, open_stdout())
        try:
            conduct(design, stage, results, announce)
        except KeyboardInterrupt:
            raise Exit(INTERRUPTED) from None
    if results.has_faults:
        raise Exit(1)
