"""`spectre soak`."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from spectre_ray.cli.failing import failing_plainly
from spectre_ray.deployments.signals import stop_as_by_ctrl_c
from spectre_ray.tools.bench.text import printable

Source = Annotated[str, typer.Option(help="A hub id or a folder.")]

_LOG_CHARS = 8000


def soak(
    minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="Of load.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the requests and the faults.")] = 0,
    target: Source = "HuggingFaceTB/SmolLM2-360M-Instruct",
    drafter: Source = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Start a small fleet of its own, abuse it, and check every answer and what is left."""
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.tools.soak.fleet import Fleet, SoakError
    from spectre_ray.tools.soak.run import Soak

    stop_as_by_ctrl_c()
    with (
        failing_plainly(ConfigError, SoakError),
        tempfile.TemporaryDirectory(prefix="spectre-soak-") as folder,
    ):
        fleet = Fleet(target, drafter, Path(folder))
        run = Soak(fleet, 60 * minutes, seed, typer.echo)
        faults = asyncio.run(run.run())

        for counts in (run.events, run.users.outcomes, run.users.remarks):
            for what, count in counts.most_common():
                typer.echo(f"{count:7}  {printable(what)}")
        typer.echo(f"{run.users.accepted:7}  draft tokens accepted")
        if faults:
            typer.echo(f"The fleet said:\n{fleet.log.read_text(errors='replace')[-_LOG_CHARS:]}")
            raise SoakError("\n".join(faults))
    typer.echo("Passed: no answer differed, and nothing was left behind.")
