"""Runs in Serve's HTTP proxy, and sets up what only the proxy can do for a connection."""

import logging
import socket

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

logger = logging.getLogger(__name__)

READ_STALL_LIMIT_S = 60.0


def middlewares(limit_s: float = READ_STALL_LIMIT_S) -> list[Middleware]:
    """For `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH`, which runs before the server starts."""
    # Serve leaves the parser to uvicorn, whose choice, httptools, loses the body of a request that
    # offers an upgrade to HTTP/2. Java's HttpClient offers one by default.
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]
    return [Middleware(ReadStallLimit, limit_s)]


class ReadStallLimit:
    """Cuts off a client that has stopped reading.

    The proxy gives the gateway no backpressure, so only the proxy can tell. It leaves that to the
    kernel: a timer around `send` would start only once megabytes of socket buffers were full, and
    would miss a response that ends in them. The kernel counts from when the client's window closes.
    It then drops the connection with no flush, and the proxy cancels the request as after any
    disconnect.
    """

    def __init__(self, app: ASGIApp, limit_s: float) -> None:
        self._app, self._limit_ms = app, round(limit_s * 1000)
        self._has_warned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # ASGI has no way to the socket, but uvicorn's `receive` is a method of what holds it.
            transport = receive.__self__.transport  # type: ignore[attr-defined]
            if not transport.is_closing():
                connection = transport.get_extra_info("socket")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, self._limit_ms)
        except (AttributeError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Clients that stop reading will not be cut off: %r", error)
        await self._app(scope, receive, send)
