"""Speaks HTTP to an OpenAI-compatible server, and stamps each event as it arrives."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx2
import msgspec

from spectre_ray.fleet_client import ADMIN_KEY_ENV, DEFAULT_URL, NO_PROXY_FOR_LOOPBACK
from spectre_ray.tools import ToolError
from spectre_ray.tools.completions import Completion, error_text, read_completion
from spectre_ray.tools.status import FleetStatus


class StatusError(ToolError):
    """The server answered with a status that is no success."""

    def __init__(self, url: str, status: int, body: str) -> None:
        hint = "; see --api-key-env" * (status == 401)
        super().__init__(f"{url} answered {status}: {error_text(body)}{hint}")
        self.status, self.body = status, body


class TooSlowError(ToolError):
    """A request ran past its timeout."""


def root_url(url: str, option: str) -> str:
    """The server's address with neither a trailing slash nor /v1."""
    try:
        parsed = httpx2.URL(url if "://" in url else f"http://{url}")
    except httpx2.InvalidURL as error:
        raise ToolError(f"{option} is not a URL: {error}") from error
    # The address is printed and saved in the report, so it must hold no secret.
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise ToolError(f"{option} must hold no login or query; pass a key with --api-key-env")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ToolError(f"{option} is {url!r}; use an address like {DEFAULT_URL}")
    return str(parsed).rstrip("/").removesuffix("/v1")


def read_key(variable: str | None) -> str | None:
    """No message repeats what --api-key-env was given, in case it was the key itself."""
    if variable is None:
        return None
    key, is_admin = os.environ.get(variable, "").strip(), variable == ADMIN_KEY_ENV
    if not key:
        raise ToolError("--api-key-env names no variable that is set; give its name, not the key")
    if not (key.isascii() and key.isprintable()):
        role = ADMIN_KEY_ENV if is_admin else "the key that --api-key-env names"
        raise ToolError(f"{role} must be printable ASCII")
    return key


def open_http(keep_alive: bool = True) -> httpx2.AsyncClient:
    # A bounded pool would queue requests here and bill the wait to the server. Connections idle
    # while other arms run, so drop them well before the server does (often at 5 s).
    limits = httpx2.Limits(
        max_connections=None,
        max_keepalive_connections=None if keep_alive else 0,
        keepalive_expiry=2,
    )
    return httpx2.AsyncClient(timeout=None, limits=limits, mounts=NO_PROXY_FOR_LOOPBACK)


@dataclass(frozen=True)
class Server:
    http: httpx2.AsyncClient
    url: str
    timeout_s: float
    api_key: str | None = field(default=None, repr=False)

    async def call(self, path: str, body: Mapping[str, object] | None = None) -> bytes:
        async with self.request(path, body) as response:
            return await response.aread()

    async def models(self) -> list[str]:
        try:
            first, *rest = json.loads(await self.call("/v1/models"))["data"]
            return [str(model["id"]) for model in (first, *rest)]
        except (ValueError, LookupError, TypeError) as error:
            raise ToolError(f"{self.url}/v1/models lists no model; name one") from error

    async def base_of(self, name: str) -> str:
        """The model whose replicas answer for a name, which may be an alias's or an adapter's."""
        with suppress(ToolError, ValueError, AttributeError):  # another server may have no cards
            card = json.loads(await self.call(f"/v1/models/{quote(name)}"))
            return str(card.get("alias_of") or card.get("parent") or name)
        return name

    async def status(self, timeout_s: float | None = None) -> FleetStatus:
        try:
            async with self.request("/fleet/status", timeout_s=timeout_s) as response:
                return msgspec.json.decode(await response.aread(), type=FleetStatus)
        except (ValueError, msgspec.DecodeError) as error:
            raise ToolError(
                f"{self.url}/fleet/status is not a spectre-ray fleet's: {error}"
            ) from error

    async def set_policy(self, model: str, policy: str | None) -> None:
        await self.call("/fleet/policy", {"model": model, "policy": policy})

    async def chat(self, fields: Mapping[str, object]) -> Completion:
        """Streamed, and with no cached prompt unless `fields` has a `cache_salt`."""
        body = {
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "cache_salt": secrets.token_hex(16),
            "cache_prompt": False,  # which llama.cpp reads instead
            **fields,
        }
        sent_s = time.perf_counter()
        async with self.request("/v1/chat/completions", body) as response:
            events = httpx2.EventSource(response)
            timed = [(time.perf_counter() - sent_s, each.data) async for each in events]
        return read_completion([(at_s, data) for at_s, data in timed if data])

    @asynccontextmanager
    async def request(
        self, path: str, body: Mapping[str, object] | None = None, timeout_s: float | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Posts `body`, or gets if there is none. The timeout covers reading the response."""
        url, method = self.url + path, "GET" if body is None else "POST"
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        timeout_s = timeout_s or self.timeout_s
        try:
            async with (
                asyncio.timeout(timeout_s),
                self.http.stream(method, url, json=body, headers=headers) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise StatusError(url, response.status_code, response.text)
                yield response
        except TimeoutError as error:
            raise TooSlowError(f"{url} took over {timeout_s:g} s; raise --timeout") from error
        except httpx2.ConnectError as error:
            raise ToolError(f"cannot reach {self.url} ({error}); is the server up?") from error
        except httpx2.HTTPError as error:
            raise ToolError(f"{url} failed: {str(error) or type(error).__name__}") from error


@asynccontextmanager
async def connect(url: str, timeout_s: float, api_key: str | None) -> AsyncIterator[Server]:
    async with open_http() as http:
        yield Server(http, url, timeout_s, api_key)
