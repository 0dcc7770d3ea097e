"""HTTP plumbing: bounded bodies, hang-ups, and every error in its client's shape."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from msgspec import DecodeError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from spectre_ray.api.errors import ApiError, field_path
from spectre_ray.api.field_types import MAX_BODY_BYTES, REFUSED
from spectre_ray.api.json_limits import decode_body
from spectre_ray.api.refusals import unserved_route

T = TypeVar("T")

_BODY_TIMEOUT_S = 60
_LARGE_BODY_BYTES = 64 << 10
_PAUSE_S = 0.002  # before a large body is parsed, in which the event loop serves the others
_BRANCH = re.compile(r"\[|^str$|^[A-Z]")  # how pydantic names the branch of a union
_LOST_IN_UPGRADE = (
    "the request has an Upgrade header, and this server's HTTP parser drops the body of such a "
    "request; use HTTP/1.1 (Java: HttpClient.Version.HTTP_1_1), or start Serve's proxy with "
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=spectre_ray.deployments.proxy:middlewares"
)


class _JsonRequest(Request):
    """Its body is read up front, within limits, as strict JSON: no NaN, no lone surrogates."""

    async def read(self, large_bodies: asyncio.Lock) -> None:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for part in self.stream():
                    body += part
                    if len(body) > MAX_BODY_BYTES:
                        raise ApiError(413, f"the request body is over {MAX_BODY_BYTES} bytes")
        except TimeoutError:
            raise ApiError(408, f"the request body took over {_BODY_TIMEOUT_S} s") from None
        except ClientDisconnect:
            raise ApiError(499, "the client hung up before its body was read") from None
        # Browsers send other types across origins without asking, so this also stops forgery.
        if "json" not in self.headers.get("content-type", "").partition(";")[0].lower():
            raise ApiError(400, "send a JSON body, with Content-Type: application/json")
        if not body and "upgrade" in self.headers:
            raise ApiError(400, _LOST_IN_UPGRADE)
        if len(body) > _LARGE_BODY_BYTES:
            async with large_bodies:  # or those that arrive together would make one long stall
                await asyncio.sleep(_PAUSE_S)
        try:
            self._body = bytes(body)
            self._json = decode_body(self._body)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ApiError(400, f"the request body is not valid JSON: {error}") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, large_bodies = super().get_route_handler(), asyncio.Lock()

        async def read_and_handle(request: Request) -> Response:
            if request.method in ("POST", "PUT"):
                request = _JsonRequest(request.scope, request.receive)
                await request.read(large_bodies)
            return await handle(request)

        return read_and_handle


class EventStream(StreamingResponse):
    """Closes `source` however the response ends, so that a hang-up frees the engine at once."""

    def __init__(
        self, events: AsyncGenerator[bytes, None], source: AsyncGenerator[Any, None]
    ) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await unless_hung_up(receive, self.stream_response(send))


async def unless_hung_up(receive: Receive, work: Awaitable[T]) -> T | None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])


def route_path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def refusal(error: Exception, scope: Scope) -> Response:
    path = route_path(scope)
    shaped = _as_api_error(error, path)
    if trace := scope.get("trace"):
        trace.fail(shaped)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if shaped.is_final:
        headers["X-Should-Retry"] = "false"  # which OpenAI's and Anthropic's SDKs obey
    elif shaped.status in (429, 503):
        headers["Retry-After"] = "1"
    if shaped.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return JSONResponse(
        shaped.anthropic_body if is_anthropic else shaped.body, shaped.status, headers
    )


def shape_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return refusal(error, request.scope)

    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def _progress(fault: Any) -> tuple[int, bool]:
    """Of a union's branches, the one that got furthest is the one that was meant."""
    return len(fault["loc"]), fault["type"] in (REFUSED, "value_error")


def _as_api_error(error: Exception, route: str) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException(status_code=404) if reason := unserved_route(route):
            return ApiError(404, reason, code="unsupported_route")
        case HTTPException(status_code=404):
            return ApiError(404, "there is no such route; GET /openapi.json lists them")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case RequestValidationError():
            fault = max(error.errors(), key=_progress)
            steps = [step for step in fault["loc"][1:] if not _BRANCH.search(str(step))]
            if fault["type"] == REFUSED:
                steps.append(fault["ctx"]["field"])
            path = field_path(steps)[:200]
            if fault["type"] == REFUSED:
                message = f"{path} is not supported here; {fault['ctx']['way_out']}"
                return ApiError(400, message, path, REFUSED)
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "model_attributes_type":
                cause = "Input should be a JSON object"
            return ApiError(400, f"{path or 'the request body'}: {cause}", path or None)
    return ApiError(500, "the gateway failed; its log has the cause")
