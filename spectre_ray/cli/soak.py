"""`spectre soak`."""

import asyncio
import signal
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from spectre_ray.bench.text import printable

Source = Annotated[str, typer.Option(help="A hub id or a folder.")]


def soak(
    minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="Of load.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the requests and the faults.")] = 0,
    target: Source = "HuggingFaceTB/SmolLM2-360M-Instruct",
    drafter: Source = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Start a small fleet of its own, abuse it, and check every answer and what is left."""
    from spectre_ray.deployments.config import ConfigError
    from spectre_ray.soak.fleet import Fleet, SoakError
    from spectre_ray.soak.run import Soak

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # stop the fleet
    try:
        with tempfile.TemporaryDirectory(prefix="spectre-soak-") as folder:
            fleet = Fleet(target, drafter, Path(folder))
            found = asyncio.run(Soak(fleet, 60 * minutes, seed, typer.echo).run())
    except (ConfigError, SoakError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None

    for counts in (found.events, found.outcomes, found.remarks):
        for what, count in counts.most_common():
            typer.echo(f"{count:7}  {printable(what)}")
    early, late = (size >> 20 for size in found.memory_bytes)
    typer.echo(f"{found.accepted:7}  draft tokens accepted")
    typer.echo(f"Memory at rest went from {early} to {late} MiB.")
    for fault in found.faults:
        typer.echo(f"FAILED: {printable(fault)}")
    if found.faults:
        raise typer.Exit(1)
    typer.echo("Passed: no answer differed, and nothing was left behind.")
