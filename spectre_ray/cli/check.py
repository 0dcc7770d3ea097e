"""`spectre check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from spectre_ray.terminal import failing_plainly


def check(
    config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")],
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, help="The cluster's GPUs, for `device: auto`.", show_default="this machine's"
        ),
    ] = None,
    request_tokens: Annotated[
        int, typer.Option(min=1, help="Count the requests of this length that fit at once.")
    ] = 2048,
    gpu_gib: Annotated[
        float | None,
        typer.Option(
            min=1,
            max=10_000,
            help="Each GPU's memory, for that count.",
            show_default="by accelerator_type",
        ),
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="List every model and pair of a large fleet too.")
    ] = False,
) -> None:
    """Check a config, and show each model's memory and drafters. Loads no weights."""
    # Here, so that the other commands start without Ray.
    from spectre_ray.config import machine, preview
    from spectre_ray.config.survey import survey_all
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.deployments.serve_file import ServeFile

    gpus = machine.usable_gpus() if gpus is None else gpus
    with failing_plainly(ConfigError, about=config):
        file = ServeFile.read(config)
        warnings = list(file.warnings())
        models = sum(len(fleet.models) for fleet in file.fleets.values())
        brief = models > preview.MOST_DETAILED_MODELS and not show_all
        try:
            fleets = survey_all(file.fleets, gpus)
        except ConfigError as error:
            faults = preview.merged(str(error).splitlines(), r"models\[\d+\]")
            raise ConfigError("\n".join(faults) if brief else error) from None

    surveyed = [model for fleet in fleets.values() for model in fleet]
    node_bytes, cores = machine.total_memory_bytes(), machine.usable_cores()
    Console().print(preview.memory_table(surveyed, node_bytes, brief))
    lines = preview.total_lines(surveyed, node_bytes, brief)
    lines += ["", *preview.capacity_lines(surveyed, request_tokens, node_bytes, gpu_gib, brief)]
    for host in (name for name, fleet in file.fleets.items() if not fleet.join):
        members = [name for name, fleet in file.fleets.items() if host in (name, fleet.join)]
        lines += ["", *preview.pairing_lines([m for name in members for m in fleets[name]], brief)]
    if brief:
        lines += ["", f"That is a summary of {models} models; --all lists each."]
    lines += ["", *preview.warning_lines(surveyed, warnings, node_bytes, cores, brief)]
    typer.echo("\n".join([*lines, f"{config} is valid."]))
