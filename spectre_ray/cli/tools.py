"""The commands of the tools. Each imports its tool when it runs, so the others start quickly."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Exit, Option

from spectre_ray.deployments.signals import stop_as_by_ctrl_c
from spectre_ray.fleet_client import DEFAULT_URL
from spectre_ray.terminal import failing_plainly
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.options import AdviceOptions
from spectre_ray.tools.bench.options import BenchOptions

_DASHBOARD = "http://127.0.0.1:8265"

_Force = Annotated[bool, Option("--force", help="Replace output files that exist.")]
_Source = Annotated[str, Option(help="A hub id or a folder.")]
_with_parameters_of = partial(wraps, assigned=["__annotations__"], updated=[])


@_with_parameters_of(BenchOptions)
def bench(**options: Any) -> None:
    """Measure a server with speculation on and off, or a fleet under open-loop traffic.

    With --rate, --ramp or --trace it sends traffic; otherwise it runs a sweep.
    """
    from spectre_ray.tools.bench.command import run_bench

    stop_as_by_ctrl_c()  # so that an evicted pod keeps its report, and a policy is put back
    with failing_plainly(ToolError):
        run_bench(BenchOptions(**options))


@_with_parameters_of(AdviceOptions)
def advise(**options: Any) -> None:
    """Say from your own logs whether a drafter would pay. Needs no fleet and no GPU."""
    from spectre_ray.tools.advise.run import run_advise

    with _simulating():
        run_advise(AdviceOptions(**options))


def profile(
    models: Annotated[list[str], Argument(help="Hub ids or folders.")],
    json: Annotated[Path, Option(help="Write the profile here.")],
    force: _Force = False,
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="the cores here")] = None,
) -> None:
    """Load models and time their passes on this machine's CPU, for `advise` and `simulate`."""
    from spectre_ray.tools.advise.profile import run_profile

    with _simulating():
        run_profile(models, threads, json, force)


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
    force: _Force = False,
) -> None:
    """Predict a pair's speed, or a fleet's latency and cost. Needs no weights, Ray or GPU."""
    from spectre_ray.tools.sim.scenario.run import run_scenario

    with _simulating(scenario):
        run_scenario(scenario, trace, profile, out, force)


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
    force: _Force = False,
    live: Annotated[
        bool, Option("--live", help="Use a running fleet. Every run restarts all its models.")
    ] = False,
    url: Annotated[
        str | None, Option(help="With --live, the fleet's address.", show_default=DEFAULT_URL)
    ] = None,
    address: Annotated[
        str | None, Option(help="With --live, its Ray dashboard.", show_default=_DASHBOARD)
    ] = None,
    api_key_env: Annotated[
        str | None, Option(help="With --live, the variable that holds its API key.")
    ] = None,
) -> None:
    """Compare settings of a fleet over several seeds, in the simulator or on a running fleet."""
    from spectre_ray.deployments.applying import Cluster
    from spectre_ray.tools.client import read_key, root_url
    from spectre_ray.tools.files import OutputFiles
    from spectre_ray.tools.study.design import Design
    from spectre_ray.tools.study.live import LiveFleet
    from spectre_ray.tools.study.run import StudyResults, run_study
    from spectre_ray.tools.study.simulated import Simulation

    with _simulating(file), ExitStack() as stack:
        if live and profile:
            raise ToolError("--profile is for a simulation; drop it, or drop --live")
        if not live and (url or address or api_key_env):
            raise ToolError("--url, --address and --api-key-env need --live")
        design = Design(file, trace)
        files = OutputFiles(force, input=[file, design.fleet_path, trace, profile])
        results = StudyResults(design, out, files)
        stop_as_by_ctrl_c()  # so that an evicted pod or a closed terminal puts the fleet back
        if live:
            base, key = root_url(url or DEFAULT_URL, "--url"), read_key(api_key_env)
            fleet = LiveFleet(design, Cluster(address or _DASHBOARD), base, key)
            stack.enter_context(fleet.borrowed())
        run_study(design, fleet if live else Simulation(design, profile), results)
    if results.has_faults:
        raise Exit(1)


def soak(
    minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="Of load.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the requests and the faults.")] = 0,
    target: _Source = "HuggingFaceTB/SmolLM2-360M-Instruct",
    drafter: _Source = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Start a small fleet of its own, abuse it, and check every answer and what is left."""
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.tools.soak.run import run_soak

    stop_as_by_ctrl_c()
    with failing_plainly(ConfigError, ToolError):
        run_soak(target, drafter, 60 * minutes, seed)


@contextmanager
def _simulating(file: Path | None = None) -> Iterator[None]:
    """Fails plainly, naming the `file` where its keys are at fault."""
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.emulation.costs import CostError
    from spectre_ray.kernels.interface import KernelCacheError
    from spectre_ray.models.fields import ModelError

    with ExitStack() as stack:
        stack.enter_context(failing_plainly(ToolError, KernelCacheError, ModelError))
        stack.enter_context(failing_plainly(ConfigError, CostError, about=file))
        for name in ("speculation", "router"):  # a simulated breaker that opens is no fault
            logger = logging.getLogger(f"spectre_ray.{name}")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
