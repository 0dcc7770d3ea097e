"""`spectre serve`."""

from pathlib import Path
from typing import Annotated

import typer

from spectre_ray.deployments.local_ray import local_ray_environment


def serve(config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")]) -> None:
    """Check a fleet's config, then serve it on this machine until Ctrl-C."""
    with local_ray_environment():
        # Ray reads its environment as it is imported.
        from spectre_ray.deployments.config import ConfigError
        from spectre_ray.deployments.launcher import serve_until_stopped

        try:
            serve_until_stopped(config, typer.echo)
        except ConfigError as error:
            typer.echo(f"error: {config}: {error}", err=True)
            raise typer.Exit(1) from None
