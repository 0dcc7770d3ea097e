"""API keys: who may call what."""

import hashlib
import hmac
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre_ray.api.errors import ApiError
from spectre_ray.api.fleet_page import is_page
from spectre_ray.api.http import refusal


@dataclass(frozen=True, repr=False)
class Keys:
    users: Collection[str] = ()
    admins: Collection[str] = ()

    def identify(self, authorization: str, changes_fleet: bool) -> bytes:
        """Returns a digest that stands for the caller. With no keys, all callers are one."""
        scheme, _, key = authorization.partition(" ")
        digest = _digest(key.strip() if scheme.lower() == "bearer" else "")
        is_user, is_admin = _is_among(digest, self.users), _is_among(digest, self.admins)
        is_guarded = self.users or (changes_fleet and self.admins)
        if is_guarded and not (is_user or is_admin):
            message = "send a valid key as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")
        if is_guarded and changes_fleet and not is_admin:
            raise ApiError(403, "changing the fleet takes a key from admin_keys_env")
        return digest if self.users else _digest("")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_among(digest: bytes, keys: Collection[str]) -> bool:
    """Compares with every key, and by digest, so the time taken says nothing about any of them."""
    return sum(hmac.compare_digest(digest, _digest(key)) for key in keys) > 0


class Guard:
    """Middleware, so that a new route is guarded by default and no body is read before this."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", "")) + "/"
            changes_fleet = path.startswith("/fleet/") and scope["method"] != "GET"
            try:
                if changes_fleet or not (path.startswith("/health/") or is_page(path)):
                    authorization = Headers(scope=scope).get("authorization", "")
                    scope["caller"] = self._keys.identify(authorization, changes_fleet)
            except ApiError as error:
                app = refusal(error)
        await app(scope, receive, send)
