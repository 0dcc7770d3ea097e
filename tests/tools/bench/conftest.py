import httpx2
import pytest

from spectre_ray.tools import client
from spectre_ray.tools.bench import sweep
from tests.tools.bench.mock_server import MockServer


@pytest.fixture
def server(monkeypatch):
    server = MockServer()
    transport = httpx2.MockTransport(server)
    monkeypatch.setattr(client, "open_http", lambda: httpx2.AsyncClient(transport=transport))
    monkeypatch.setattr(sweep, "STALE_S", 0)
    return server
