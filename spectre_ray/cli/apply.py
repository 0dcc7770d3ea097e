"""`spectre apply`."""

from pathlib import Path
from typing import Annotated

import typer

from spectre_ray.terminal import failing_plainly


def apply(
    config: Annotated[Path, typer.Argument(help="A Ray Serve config file.")],
    address: Annotated[
        str, typer.Option(envvar="RAY_DASHBOARD_ADDRESS", help="The cluster's Ray dashboard.")
    ] = "http://127.0.0.1:8265",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the difference.")] = False,
    only_print: Annotated[
        bool,
        typer.Option("--print", help="Print the Serve config, for KubeRay. Needs no cluster."),
    ] = False,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, help="The GPUs that the models share out.", show_default="the cluster's"
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(help="Read the models' small files here first, as `spectre check` does."),
    ] = True,
) -> None:
    """Show how a running fleet differs from a config, and change only that."""
    # Here, so that the other commands start without Ray.
    from spectre_ray.config.validation import ConfigError
    from spectre_ray.deployments import applying

    with failing_plainly(ConfigError):
        cluster = None if only_print else applying.Cluster(address)
    with failing_plainly(ConfigError, about=config):
        if cluster:
            applying.apply(config, cluster, gpus, check, dry_run, typer.echo)
        else:
            typer.echo(applying.printed(config, gpus or 0, check), nl=False)
