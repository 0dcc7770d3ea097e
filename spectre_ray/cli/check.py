"""`spectre check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from spectre_ray.cli.failing import failing_plainly


def check(
    config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")],
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, help="The cluster's GPUs, for `device: auto`.", show_default="this machine's"
        ),
    ] = None,
) -> None:
    """Check a config, and show each model's memory and drafters. Loads no weights."""
    # Here, so that the other commands start without Ray.
    from spectre_ray.config import machine
    from spectre_ray.config.gpus import accelerator_warnings
    from spectre_ray.config.preview import memory_table, pairing_lines, total_lines
    from spectre_ray.config.schema import ConfigError
    from spectre_ray.config.sizing import survey_all
    from spectre_ray.deployments.serve_file import ServeFile

    gpus = machine.usable_gpus() if gpus is None else gpus
    with failing_plainly(ConfigError, about=config):
        file = ServeFile.read(config)
        fleets = survey_all(file.fleets, gpus)

    surveyed, node_bytes = list(fleets.values()), machine.total_memory_bytes()
    Console().print(memory_table(surveyed, node_bytes))
    typer.echo("\n".join(total_lines(surveyed, node_bytes, machine.usable_cores())))
    for host in (name for name, fleet in file.fleets.items() if not fleet.join):
        members = [name for name, fleet in file.fleets.items() if host in (name, fleet.join)]
        typer.echo("\n" + "\n".join(pairing_lines([m for name in members for m in fleets[name]])))
    typer.echo()
    models = (model for fleet in file.fleets.values() for model in fleet.models)
    for warning in (*file.warnings(), *accelerator_warnings(models)):
        typer.echo(f"Warning: {warning}")
    typer.echo(f"{config} is valid.")
