"""Commands that change a running fleet. They send the key in SPECTRE_ADMIN_KEY, if it is set."""

import json
from typing import Annotated, Any

import typer

from spectre_ray.fleet_client import DEFAULT_URL, FleetError, Url, call
from spectre_ray.terminal import failing_plainly

Model = Annotated[str | None, typer.Argument(help="A model; the whole fleet if left out.")]
Replica = Annotated[str, typer.Argument(help="A replica's id, as `spectre status` shows it.")]


def pause(model: Model = None, url: Url = DEFAULT_URL) -> None:
    """Stop speculating. Requests go on, decoded plainly."""
    _post(url, "pause", {"model": model})


def resume(model: Model = None, url: Url = DEFAULT_URL) -> None:
    """Speculate again after a pause."""
    _post(url, "resume", {"model": model})


def policy(
    model: str,
    name: Annotated[
        str, typer.Argument(help="off, auto, ordinary, parallel, hybrid or configured.")
    ],
    url: Url = DEFAULT_URL,
) -> None:
    """Change a model's speculation policy; `configured` returns to the config's."""
    name = name.lower()
    _post(url, "policy", {"model": model, "policy": None if name == "configured" else name})


def cordon(replica: Replica, url: Url = DEFAULT_URL) -> None:
    """Stop a replica from lending itself. It still serves its own users."""
    _post(url, "cordon", {"replica": replica})


def uncordon(replica: Replica, url: Url = DEFAULT_URL) -> None:
    """Let a cordoned replica lend itself again."""
    _post(url, "uncordon", {"replica": replica})


def _post(url: str, action: str, body: dict[str, Any]) -> None:
    with failing_plainly(FleetError):
        typer.echo(json.dumps(call(url, action, body), indent=2))
