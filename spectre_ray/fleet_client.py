"""Calls a running fleet for a command, with the key in SPECTRE_ADMIN_KEY or SPECTRE_API_KEY."""

import os
import re
from typing import Annotated, Any

import httpx2
import typer

Url = Annotated[str, typer.Option(help="The fleet's address.")]

DEFAULT_URL = "http://127.0.0.1:8000"
ADMIN_KEY_ENV = "SPECTRE_ADMIN_KEY"
NO_PROXY_FOR_LOOPBACK = {"all://127.0.0.1": None, "all://localhost": None, "all://[::1]": None}
"""A proxy named in the environment cannot reach this machine's loopback, and would see the key."""

_KEY_VARIABLES = ("SPECTRE_API_KEY", ADMIN_KEY_ENV)


class FleetError(Exception):
    """The message says what to do."""


def call(url: str, action: str, body: dict[str, Any] | None = None) -> Any:
    """Posts `body`, or gets if there is none."""
    base = (url if "://" in url else f"http://{url}").rstrip("/")
    base = re.sub(r"(?<!/)/(v1|fleet)$", "", base)  # one step of the path, and never the host
    variables = _KEY_VARIABLES if body is None else _KEY_VARIABLES[1:]
    key = next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    method = "GET" if body is None else "POST"
    try:
        with httpx2.Client(mounts=NO_PROXY_FOR_LOOPBACK, timeout=20) as http:
            response = http.request(method, f"{base}/fleet/{action}", json=body, headers=headers)
    except httpx2.LocalProtocolError:  # whose message would show the key
        raise FleetError(f"the key in {' or '.join(variables)} is not one line") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise FleetError(
            f"no fleet answers at {url} ({error}); is `spectre serve` running? "
            "For a fleet elsewhere, pass --url"
        ) from None
    try:
        answer = response.json()
        if response.is_success:
            return answer
        message = answer["error"]["message"]
    except (ValueError, LookupError, TypeError):
        raise FleetError(
            f"{url} is not a spectre-ray fleet: it answered {response.status_code}"
            + ". Or it is still starting" * (response.status_code == 404)
        ) from None
    if response.status_code in (401, 403):
        message = f"{'the key was refused' if key else 'no key was sent'}: {message}"
        message += f"; put it in {variables[0]}"
    raise FleetError(message)
