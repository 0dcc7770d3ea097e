import httpx
import pytest

from spectre_ray.tools.bench import fleet, run
from tests.tools.bench.mock_server import MockServer


@pytest.fixture
def server(monkeypatch):
    server = MockServer()
    transport = httpx.MockTransport(server)
    monkeypatch.setattr(run, "open_http", lambda: httpx.AsyncClient(transport=transport))
    monkeypatch.setattr(fleet, "STALE_S", 0)
    return server
