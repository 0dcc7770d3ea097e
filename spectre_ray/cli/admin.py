"""Commands that change a running fleet. They send the key in SPECTRE_ADMIN_KEY, if it is set."""

import json
import os
from typing import Annotated, Any, NoReturn

import httpx
import typer

Url = Annotated[str, typer.Option(help="The fleet's address.")]
Model = Annotated[str | None, typer.Argument(help="A model; the whole fleet if left out.")]
Replica = Annotated[str, typer.Argument(help="A replica's id, as in /fleet/status.")]

_DEFAULT_URL = "http://127.0.0.1:8000"


def pause(model: Model = None, url: Url = _DEFAULT_URL) -> None:
    """Stop speculating. Requests go on, decoded plainly."""
    _post(url, "pause", {"model": model})


def resume(model: Model = None, url: Url = _DEFAULT_URL) -> None:
    """Speculate again after a pause."""
    _post(url, "resume", {"model": model})


def policy(
    model: str,
    name: Annotated[str, typer.Argument(help="off, ordinary, parallel, hybrid or configured.")],
    url: Url = _DEFAULT_URL,
) -> None:
    """Change a model's speculation policy; `configured` returns to the config's."""
    _post(url, "policy", {"model": model, "policy": None if name == "configured" else name})


def cordon(replica: Replica, url: Url = _DEFAULT_URL) -> None:
    """Stop a replica from lending itself. It still serves its own users."""
    _post(url, "cordon", {"replica": replica})


def uncordon(replica: Replica, url: Url = _DEFAULT_URL) -> None:
    """Let a cordoned replica lend itself again."""
    _post(url, "uncordon", {"replica": replica})


def _post(url: str, action: str, body: dict[str, Any]) -> None:
    base = url.rstrip("/").removesuffix("/v1")
    key = os.environ.get("SPECTRE_ADMIN_KEY", "").strip()
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    try:
        response = httpx.post(f"{base}/fleet/{action}", json=body, headers=headers, timeout=20)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        _fail(f"no fleet answers at {url} ({error}); is `spectre serve` running?")
    try:
        answer = response.json()
        if not response.is_success:
            _fail(answer["error"]["message"])
    except (ValueError, LookupError, TypeError):
        _fail(f"{url} is not a spectre-ray fleet: it answered {response.status_code}")
    typer.echo(json.dumps(answer, indent=2))


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
