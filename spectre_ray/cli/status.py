"""`spectre status`."""

import contextlib
import json
import time
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from spectre_ray.cli.status_tables import Period, status_tables
from spectre_ray.fleet_client import DEFAULT_URL, FleetError, Url, call
from spectre_ray.terminal import failing_plainly, open_stdout, printable

_PERIOD_S = 2.0


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every two seconds.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print /fleet/status; with --watch, one line each time.")
    ] = False,
    period: Annotated[Period, typer.Option(help="To add the savings up over.")] = Period.DAY,
) -> None:
    """Show who drafts for whom, and what it earns. Sends the key in SPECTRE_API_KEY."""
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch_json(url) if as_json else _watch(url, period, open_stdout())
        return
    with failing_plainly(FleetError):
        if as_json:
            typer.echo(json.dumps(_read(url), indent=2))
        else:
            open_stdout().print(status_tables(_read(url), period))


def _read(url: str) -> dict[str, Any]:
    answer = call(url, "status")
    if not (isinstance(answer, dict) and answer.keys() >= {"replicas", "pairings", "decisions"}):
        raise FleetError(f"{url} is not a spectre-ray fleet of this version")
    return answer


def _watch(url: str, period: Period, console: Console) -> None:
    """It outlasts a fleet that is away, so it can watch one start."""
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                shown: RenderableType = status_tables(_read(url), period)
            except FleetError as error:
                shown = Text(f"{time.strftime('%X')} {printable(str(error))}", "red")
            live.update(shown, refresh=True) if console.is_terminal else console.print(shown)
            time.sleep(_PERIOD_S)


def _watch_json(url: str) -> None:
    while True:
        try:
            typer.echo(json.dumps(_read(url)))
        except FleetError as error:
            typer.echo(f"error: {printable(str(error))}", err=True)
        time.sleep(_PERIOD_S)
