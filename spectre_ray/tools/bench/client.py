"""Speaks HTTP to an OpenAI-compatible server, and stamps each event as it arrives."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httpx

from spectre_ray.tools.bench.errors import BenchError, StatusError, TooSlowError
from spectre_ray.tools.bench.stream import Reply, error_text, read_reply

NO_PROXY_FOR_LOOPBACK = {"all://127.0.0.1": None, "all://localhost": None, "all://[::1]": None}
"""A proxy named in the environment cannot reach this machine's loopback, and would see the key."""


def root_url(url: str, option: str) -> str:
    """The server's address with neither a trailing slash nor /v1."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise BenchError(f"{option} is not a URL: {error}") from error
    # The address is printed and saved in the report, so it must hold no secret.
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise BenchError(f"{option} must hold no login or query; pass a key with --api-key-env")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise BenchError(f"{option} is {url!r}; use an address like http://127.0.0.1:8000")
    return str(parsed).rstrip("/").removesuffix("/v1")


def open_http() -> httpx.AsyncClient:
    return httpx.AsyncClient(
        timeout=None,
        # A bounded pool would queue requests here and bill the wait to the server. Connections
        # idle while other arms run, so drop them well before the server does (often at 5 s).
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2.0),
        mounts=NO_PROXY_FOR_LOOPBACK,
    )


@dataclass(frozen=True)
class Server:
    http: httpx.AsyncClient
    url: str
    timeout_s: float
    api_key: str | None = field(default=None, repr=False)

    async def get(self, path: str) -> bytes:
        async with self._request("GET", path) as response:
            return await response.aread()

    async def post(self, path: str, body: Mapping[str, object]) -> None:
        async with self._request("POST", path, body) as response:
            await response.aread()

    async def first_model(self) -> str:
        return (await self.models())[0]

    async def models(self) -> list[str]:
        async with self._request("GET", "/v1/models") as response:
            await response.aread()
        try:
            first, *rest = response.json()["data"]
            return [str(model["id"]) for model in (first, *rest)]
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{self.url}/v1/models lists no model; name one") from error

    async def chat(self, body: Mapping[str, object]) -> Reply:
        payloads: list[tuple[float, bytes]] = []
        pending = b""
        sent_s = time.perf_counter()
        async with self._request("POST", "/v1/chat/completions", body) as response:
            # Split as bytes: `aiter_lines` also breaks at U+2028, which JSON strings may hold.
            async for block in response.aiter_bytes():
                at_s = time.perf_counter() - sent_s
                *lines, pending = (pending + block).split(b"\n")
                payloads += [(at_s, data) for line in lines if (data := _data(line))]
        if data := _data(pending):
            payloads.append((time.perf_counter() - sent_s, data))
        return read_reply(payloads)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Mapping[str, object] | None = None
    ) -> AsyncIterator[httpx.Response]:
        url = self.url + path
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            async with (
                asyncio.timeout(self.timeout_s),
                self.http.stream(method, url, json=body, headers=headers) as response,
            ):
                if not response.is_success:
                    status, reason = response.status_code, error_text(await response.aread())
                    reason += "; see --api-key-env" * (status == 401)
                    raise StatusError(f"{url} answered {status}: {reason}", status)
                yield response
        except TimeoutError as error:
            message = f"{url} took over {self.timeout_s:g} s; raise --timeout"
            raise TooSlowError(message) from error
        except httpx.ConnectError as error:
            raise BenchError(f"cannot reach {self.url} ({error}); is the server up?") from error
        except httpx.HTTPError as error:
            raise BenchError(f"{url} failed: {str(error) or type(error).__name__}") from error


def _data(line: bytes) -> bytes:
    return line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b""
