import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from spectre_ray.cli import app


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, body))
        status, answer = self.server.answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def fleet():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.received, server.answer = [], (200, '{"paused": true}')
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def spectre(command, url):
    return CliRunner().invoke(app, [*command.split(), "--url", url], catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "body"),
    [
        ("pause", {"model": None}),
        ("pause large", {"model": "large"}),
        ("resume", {"model": None}),
        ("resume large", {"model": "large"}),
        ("policy large ordinary", {"model": "large", "policy": "ordinary"}),
        ("policy Large Hybrid", {"model": "Large", "policy": "hybrid"}),
        ("policy large configured", {"model": "large", "policy": None}),
        ("cordon r1", {"replica": "r1"}),
        ("uncordon r1", {"replica": "r1"}),
    ],
)
def test_a_command_posts_its_change_and_prints_the_answer(fleet, command, body):
    result = spectre(command, fleet.url)
    assert fleet.received == [(f"/fleet/{command.split()[0]}", body)]
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"paused": True})


def test_a_proxy_in_the_environment_is_not_asked_for_loopback(fleet, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", fleet.url)
    spectre("pause", fleet.url)
    assert fleet.received == [("/fleet/pause", {"model": None})]  # a proxy is sent the whole URL


@pytest.mark.parametrize(
    ("url", "base"), [("fleet", "http://fleet"), ("proxy/fleet/v1", "http://proxy/fleet")]
)
def test_a_host_or_prefix_named_fleet_is_kept(fleet, monkeypatch, url, base):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", fleet.url)
    spectre("pause", url)
    assert fleet.received == [(f"{base}/fleet/pause", {"model": None})]


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/", "/fleet"])
def test_an_openai_base_url_or_the_pages_works_too(fleet, suffix):
    spectre("pause", fleet.url + suffix)
    assert fleet.received == [("/fleet/pause", {"model": None})]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, '{"error": {"message": "there is no model"}}'), "error: there is no model\n"),
        ((404, '{"detail": "Not Found"}'), "is not a spectre-ray fleet: it answered 404"),
        ((500, "[]"), "is not a spectre-ray fleet: it answered 500"),
        ((200, "<html>"), "is not a spectre-ray fleet: it answered 200"),
        ((307, '{"moved": true}'), "is not a spectre-ray fleet: it answered 307"),
    ],
)
def test_anything_but_success_fails_with_a_message(fleet, answer, message):
    fleet.answer = answer
    result = spectre("pause large", fleet.url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("command", ["pause", "status", "status --json"])
def test_a_fleet_that_is_down_fails_with_a_hint(command):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = spectre(command, f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert result.exit_code == 1
    assert "is `spectre serve` running?" in result.stderr
