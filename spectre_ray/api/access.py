"""Who may call what: by API key, or with no keys, by where the request comes from."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fleet_page import is_page
from spectre_ray.api.http import refusal, route_path

_HOST_AND_PORT = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


@dataclass(frozen=True, repr=False)
class Keys:
    users: Collection[str] = ()
    admins: Collection[str] = ()
    open_without_keys: bool = False

    def is_admin(self, authorization: str) -> bool:
        return _is_among(_digest(_bearer(authorization)), self.admins)

    def identify(self, authorization: str, changes_fleet: bool) -> bytes:
        """Returns a digest that stands for the caller. With no keys, all callers are one."""
        digest = _digest(_bearer(authorization))
        is_user, is_admin = _is_among(digest, self.users), _is_among(digest, self.admins)
        is_guarded = self.users or (changes_fleet and self.admins)
        if is_guarded and not (is_user or is_admin):
            message = "send a valid key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        if is_guarded and changes_fleet and not is_admin:
            raise ApiError(403, "changing the fleet takes a key from admin_keys_env")
        return digest if self.users else _digest("")


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_among(digest: bytes, keys: Collection[str]) -> bool:
    """Compares with every key, and by digest, so the time taken says nothing about any of them."""
    return sum(hmac.compare_digest(digest, _digest(key)) for key in keys) > 0


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns any other name can make it resolve to loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", "localhost.")


def _require_loopback_name(headers: Headers) -> None:
    """A web page can reach loopback under its own name (DNS rebinding), but under no other."""
    host = headers.get("host", "")
    match = _HOST_AND_PORT.fullmatch(host)
    if not (match and is_loopback(match[1] or match[2] or "")):
        message = (
            f"Host is {quote(host)}, and a fleet without API keys answers only loopback names; "
            "call it as localhost, or set api_keys_env or `open_without_keys: true` in its config"
        )
        raise ApiError(421, message, code="host_not_allowed")


def _require_own_page(headers: Headers, cors_origins: Collection[str]) -> None:
    """A browser sends another site's plain POST without asking first, but says whose it is."""
    origin = headers.get("origin")
    if origin is None or origin in cors_origins or "*" in cors_origins:
        return
    is_own = origin.partition("://")[2] == headers.get("host")
    # Behind a proxy that rewrites Host, only the browser knows that the page is the fleet's.
    if not is_own and headers.get("sec-fetch-site") != "same-origin":
        message = f"a page from {quote(origin)} may not call this fleet; add it to cors_origins"
        raise ApiError(403, message, code="origin_not_allowed")


class Guard:
    """Middleware, so that a new route is guarded by default and no body is read before this."""

    def __init__(self, app: ASGIApp, keys: Keys, cors_origins: Collection[str]) -> None:
        self._app = app
        self._keys = keys
        self._cors_origins = cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._admit(scope)
            except ApiError as error:
                app = refusal(error, scope)
        await app(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        keys, headers = self._keys, Headers(scope=scope)
        authorization = headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"
        is_read = scope["method"] == "GET"
        # No stranger's page has a key, so a request that needs or has one may come from anywhere.
        if not keys.users and not keys.is_admin(authorization):
            if not keys.open_without_keys:
                _require_loopback_name(headers)
            if not is_read:
                _require_own_page(headers, self._cors_origins)
        path = route_path(scope) + "/"
        changes_fleet = path.startswith("/fleet/") and not is_read
        if changes_fleet or not (path.startswith("/health/") or is_page(path)):
            scope["caller"] = keys.identify(authorization, changes_fleet)
