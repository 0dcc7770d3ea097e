"""The `spectre` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from spectre_ray.cli import admin, tools
from spectre_ray.cli.apply import apply
from spectre_ray.cli.check import check
from spectre_ray.cli.init import init
from spectre_ray.cli.serve import serve
from spectre_ray.cli.status import status

app = typer.Typer(
    help="Serve, steer and measure a spectre-ray fleet.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"spectre-ray {version('spectre-ray')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    # Whatever the locale: any model's name can then be printed, and redirected YAML is valid.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


for command in (
    init,
    serve,
    check,
    apply,
    status,
    tools.bench,
    tools.advise,
    tools.profile,
    tools.simulate,
    tools.study,
    tools.soak,
    admin.pause,
    admin.resume,
    admin.policy,
    admin.cordon,
    admin.uncordon,
):
    app.command()(command)
