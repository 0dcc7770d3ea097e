"""The `spectre` command."""

import typer

from spectre_ray.bench.command import bench
from spectre_ray.cli import admin
from spectre_ray.cli.check import check
from spectre_ray.cli.serve import serve

app = typer.Typer(
    help="Serve, steer and measure a spectre-ray fleet.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve,
    check,
    bench,
    admin.pause,
    admin.resume,
    admin.policy,
    admin.cordon,
    admin.uncordon,
):
    app.command()(command)
