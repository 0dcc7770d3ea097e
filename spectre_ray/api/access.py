"""Who may call what: by API key, or with no keys, by where the request comes from."""

import hashlib
import ipaddress
import re
from collections.abc import Collection, Mapping

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre_ray.api.backend import Listing
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fleet_page import is_page
from spectre_ray.api.http import refusal, route_path
from spectre_ray.engine.request import Tenant

DRAFT_SESSIONS, SERVERS = 256, 8
"""Unless it says otherwise, a key's outside targets: the sessions of each, and how many."""

_HOST_AND_PORT = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


class Caller(Struct, frozen=True):
    """Whose request it is. With no keys, all callers are the default one."""

    tenant: Tenant = Tenant()
    cache_salt: bytes = digest("")
    models: frozenset[str] | None = None  # the names that it is limited to
    is_admin: bool = False
    borrows_for: frozenset[str] | None = None  # the names that its outside targets may take
    max_draft_sessions: int = DRAFT_SESSIONS
    max_servers: int = SERVERS

    def may_use(self, name: str, listing: Listing) -> bool:
        """A model comes with its aliases, but not with its adapters, which may be anyone's."""
        if self.models is None or name in self.models:
            return True
        return listing.adapter is None and listing.model in self.models

    def drafters_for(self, target: str, listings: Mapping[str, Listing]) -> frozenset[str] | None:
        """The models that may draft for an outside target of that name, unless all may."""
        if self.borrows_for is not None and target not in self.borrows_for:
            message = f"this key's borrow_for does not have {quote(target)}; add it, or use a name"
            raise ApiError(403, f"{message} that it has")
        if target in listings:
            raise ApiError(409, f"the name {quote(target)} is the fleet's own; choose another")
        if self.models is None:
            return None
        usable = (each for name, each in listings.items() if self.may_use(name, each))
        return frozenset(each.model for each in usable if each.adapter is None)


class Keys:
    """Callers by the digest of their secret, so the time of a look-up says nothing about any."""

    def __init__(
        self,
        users: Collection[str] = (),
        admins: Collection[str] = (),
        open_without_keys: bool = False,
        has_file: bool = False,
    ) -> None:
        self.open_without_keys = open_without_keys
        self.are_required = bool(users) or has_file
        self.unnamed = {
            digest(secret): Caller(
                Tenant(f"{role}[{index}]"),
                cache_salt=digest(secret if self.are_required else ""),
                is_admin=role == "admins",
            )
            for role, secrets in (("users", users), ("admins", admins))
            for index, secret in enumerate(secrets)
        }
        self.named: Mapping[bytes, Caller] = {}  # the file's, replaced whole when that changes

    def find(self, headers: Headers) -> Caller | None:
        authorization = headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"
        scheme, _, secret = authorization.partition(" ")
        sent = digest(secret.strip() if scheme.lower() == "bearer" else "")
        return self.named.get(sent) or self.unnamed.get(sent)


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
            "call it as localhost, or set keys_file, api_keys_env or `open_without_keys: true` "
            "in its config"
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
        """Puts the caller in the scope. A route that is open to strangers may get none."""
        keys, headers = self._keys, Headers(scope=scope)
        caller, is_read = keys.find(headers), scope["method"] == "GET"
        # No stranger's page has a key, so a request that needs or has one may come from anywhere.
        if not (keys.are_required or caller):
            if not keys.open_without_keys:
                _require_loopback_name(headers)
            if not is_read:
                _require_own_page(headers, self._cors_origins)
        path = route_path(scope) + "/"
        needs_admin = (
            path.startswith("/fleet/") and not is_read and (keys.are_required or keys.unnamed)
        )
        if caller or not (keys.are_required or needs_admin):
            scope["caller"] = caller = caller or Caller()
        if not needs_admin and (path.startswith("/health/") or is_page(path)):
            return
        if caller is None:
            message = "send a valid key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        if path == "/fleet/targets/" and needs_admin and not caller.is_admin:
            if caller.borrows_for is None:
                raise ApiError(403, "borrowing drafters takes a key with borrow_for, in keys_file")
            return
        if needs_admin and not caller.is_admin:
            message = "changing the fleet takes a key from admin_keys_env or with `admin: true`"
            raise ApiError(403, message)
        if path.startswith("/fleet/") and caller.models is not None:
            raise ApiError(403, "the status names every model, and this key is limited to some")
