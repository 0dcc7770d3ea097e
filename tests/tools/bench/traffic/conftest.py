import httpx
import pytest

from spectre_ray.tools.bench.traffic import command, driver


@pytest.fixture
def fleet(server, monkeypatch, tmp_path):
    """The mock server, with two models, polled quickly, and a scratch working directory."""
    transport = httpx.MockTransport(server)
    monkeypatch.setattr(command, "open_http", lambda: httpx.AsyncClient(transport=transport))
    monkeypatch.setattr(driver, "POLL_S", 0.002)
    monkeypatch.chdir(tmp_path)
    return server
