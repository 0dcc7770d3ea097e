"""`spectre serve`."""

from pathlib import Path
from typing import Annotated

import typer

from spectre_ray.deployments.local_ray import local_ray_environment
from spectre_ray.deployments.signals import stop_as_by_ctrl_c
from spectre_ray.terminal import failing_plainly


def serve(config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")]) -> None:
    """Check a fleet's config, then serve it on this machine until Ctrl-C."""
    stop_as_by_ctrl_c()  # so that a stop while it starts cleans up too
    with local_ray_environment():
        # Ray reads its environment as it is imported.
        from spectre_ray.config.validation import ConfigError
        from spectre_ray.deployments.launcher import serve_until_stopped

        with failing_plainly(ConfigError, about=config):
            serve_until_stopped(config, typer.echo)
