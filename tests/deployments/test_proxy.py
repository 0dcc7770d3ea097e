"""Serve's own HTTP server on loopback, with no cluster, and clients that read at their own pace."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
import uvloop
from ray.serve._private import http_util
from ray.serve.config import HTTPOptions
from uvicorn.config import HTTP_PROTOCOLS

from spectre_ray.deployments.proxy import ReadStallLimit, middlewares
from tests.api.test_routes import COMPLETION, serve

LIMIT_S = 0.5
LAST_CHUNK = b"0\r\n\r\n"


@pytest.fixture(params=[uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def run(request):
    return lambda scenario: request.param(asyncio.wait_for(scenario, 30))


class Stream:
    """Sends its chunks, and stays open until it is told to end or the client is gone."""

    def __init__(self, chunks):
        self.chunks, self.may_end, self.disconnected = chunks, asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        writing = asyncio.create_task(self._write(send))
        assert await receive() == {"type": "http.disconnect"}
        self.disconnected.set()
        self.may_end.set()
        await writing

    async def _write(self, send):
        for _ in range(self.chunks):
            await send({"type": "http.response.body", "body": bytes(1024), "more_body": True})
        await self.may_end.wait()
        await send({"type": "http.response.body"})


@asynccontextmanager
async def request_to(app, middlewares):
    """Yields the client's socket, with its request sent, and the server's connections."""
    loop = asyncio.get_running_loop()
    options = HTTPOptions(host="127.0.0.1", port=0)
    options.middlewares.extend(middlewares)
    serving, server = await http_util.start_asgi_http_server(app, options, event_loop=loop)
    await until(lambda: server.started)
    connections = server.server_state.connections
    try:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.setblocking(False)
            await loop.sock_connect(client, server.servers[0].sockets[0].getsockname())
            await loop.sock_sendall(client, b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
            await until(lambda: connections)
            yield client, connections
    finally:
        server.should_exit = True
        await serving


async def until(condition):
    while not condition():  # noqa: ASYNC110 (uvicorn has no event for these)
        await asyncio.sleep(0.01)


async def read(client):
    data = await asyncio.get_running_loop().sock_recv(client, 65536)
    assert data
    return data


async def read_to_the_end(client):
    tail = b""
    while tail != LAST_CHUNK:
        tail = (tail + await read(client))[-len(LAST_CHUNK) :]


@pytest.mark.parametrize("chunks", [64, 8192], ids=["hidden by the kernel", "blocking the proxy"])
def test_a_client_that_stops_reading_is_disconnected(run, chunks):
    async def scenario():
        stream = Stream(chunks)
        async with request_to(stream, middlewares(LIMIT_S)) as (client, connections):
            await stream.disconnected.wait()
            assert not connections
            with pytest.raises(ConnectionResetError):
                await read_to_the_end(client)

    run(scenario())


def test_a_finished_response_that_is_never_read_frees_its_connection(run):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": bytes(8 << 20)})

    async def scenario():
        async with request_to(app, middlewares(LIMIT_S)) as (client, connections):
            assert (await read(client)).startswith(b"HTTP/1.1 200")
            await until(lambda: not connections)

    run(scenario())


def test_a_client_that_keeps_reading_gets_the_whole_stream(run):
    """One has nothing to read for most of the time, and one is far behind."""

    async def sip(client):
        while True:
            await read(client)
            await asyncio.sleep(LIMIT_S / 20)

    async def scenario(chunks):
        stream = Stream(chunks)
        async with request_to(stream, middlewares(LIMIT_S)) as (client, _):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(sip(client), 4 * LIMIT_S)
            stream.may_end.set()
            await read_to_the_end(client)

    async def side_by_side():
        await asyncio.gather(scenario(1), scenario(8192))

    run(side_by_side())


def test_serve_loads_a_limit_of_a_minute_by_its_import_path(monkeypatch):
    path = "spectre_ray.deployments.proxy:middlewares"
    monkeypatch.setattr(http_util, "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", path)
    loaded = http_util.configure_http_middlewares(HTTPOptions()).middlewares

    async def scenario():
        async with request_to(Stream(1), loaded) as (client, connections):
            await read(client)
            [connection] = [each.transport.get_extra_info("socket") for each in connections]
            return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    assert uvloop.run(scenario()) == 60_000


def test_requests_are_served_with_one_warning_where_the_socket_is_out_of_reach(caplog):
    served = []

    async def app(scope, receive, send):
        served.append(scope)

    limited = ReadStallLimit(app, LIMIT_S)
    for scope in "ab":
        asyncio.run(limited(scope, lambda: None, None))
    assert served == ["a", "b"]
    [warning] = caplog.messages
    assert "will not be cut off" in warning


@pytest.mark.parametrize("has_our_callback", [True, False])
def test_a_post_that_offers_http2_is_served_or_told_the_cause(monkeypatch, has_our_callback):
    monkeypatch.setitem(HTTP_PROTOCOLS, "auto", HTTP_PROTOCOLS["httptools"])
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}

    async def scenario():
        async with request_to(serve().app, middlewares() if has_our_callback else []) as (
            client,
            _,
        ):
            url = f"http://127.0.0.1:{client.getpeername()[1]}/v1/completions"
            async with httpx.AsyncClient(trust_env=False) as http:
                return [await http.post(url, json=COMPLETION, headers=offer) for _ in range(2)]

    for response in asyncio.run(scenario())[: 1 + has_our_callback]:
        if has_our_callback:
            assert (response.http_version, response.json()["choices"][0]["text"]) == (
                "HTTP/1.1",
                "abc",
            )
        else:
            assert "Upgrade header" in response.json()["error"]["message"]
