"""The plugin's settings, and its reports to a fleet that comes and goes."""

import time

import httpx2
import pytest
from msgspec import json
from msgspec.structs import replace

from spectre_ray import vllm_plugin
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.engine import Limits
from spectre_ray.router.outside import OutsideOrders, read_report
from spectre_ray.speculation.outside_target import OutsideTarget
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.vllm_plugin import link
from spectre_ray.vllm_plugin.options import Options, read_key
from spectre_ray.worker.commands import Assign
from tests.router.test_outside import ABOUT
from tests.support.real_fleet import eventually
from tests.vllm_plugin.test_proposer import LEASE, Channel


def lending(policy=Policy.HYBRID):
    return httpx2.Response(200, content=json.encode(OutsideOrders(Assign(policy, (LEASE,)))))


class Gateway:
    def __init__(self):
        self.requests, self.answer = [], None

    def __call__(self, request):
        self.requests.append(request)
        if self.answer is None:
            raise httpx2.ConnectError("Connection refused")
        return self.answer

    def give(self, answer):
        """Returns once the link has acted on it."""
        self.answer, heard = answer, len(self.requests)
        eventually(lambda: len(self.requests) > heard + 2, 10)


@pytest.fixture
def linked(monkeypatch):
    gateway = Gateway()
    monkeypatch.setattr(httpx2, "HTTPTransport", lambda: httpx2.MockTransport(gateway))
    monkeypatch.setattr(link, "REPORT_PERIOD_S", 0.01)
    monkeypatch.setattr(link, "_RETRY_S", 0.01)
    target = OutsideTarget(Limits(64, 0), 100, None, Channel(), Borrowing(), time.monotonic)
    started = link.FleetLink(target, ABOUT, "k" * 40, lambda: 3, "http://127.0.0.1/x", "secret")
    yield gateway, target
    started.stop()


def test_it_pairs_once_an_absent_fleet_answers_and_says_each_trouble_once(linked, caplog):
    gateway, target = linked
    gateway.give(httpx2.Response(200, text="<html>a proxy's page</html>"))
    gateway.give(None)
    assert not target.is_paired
    gateway.give(lending(Policy.AUTO))
    assert target.is_paired
    assert caplog.text.count("malformed") == 1
    assert "secret" not in caplog.text

    last = gateway.requests[-1]
    report = read_report(json.decode(last.content))
    assert (last.headers["authorization"], report.description) == ("Bearer secret", ABOUT)
    assert (report.status.running, report.status.policy) == (3, Policy.HYBRID)
    assert 0 < report.load.requests < 3
    assert [each.lease for each in report.status.borrowed] == [LEASE]


@pytest.mark.parametrize(
    "answer", [None, httpx2.Response(503), httpx2.Response(200, json={"assign": None})]
)
def test_a_lease_outlives_a_short_absence_of_the_router_but_not_a_long_one(
    linked, monkeypatch, answer
):
    gateway, target = linked
    gateway.give(lending())
    gateway.give(answer)
    assert target.is_paired
    monkeypatch.setattr(link, "LEASE_TTL_S", 0)
    gateway.give(None)
    assert not target.is_paired


def test_a_refusal_ends_the_lease_at_once_and_is_logged(linked, caplog):
    gateway, target = linked
    gateway.give(lending())
    gateway.give(httpx2.Response(401, json={"error": {"message": "send a valid key"}}))
    assert not target.is_paired
    assert "send a valid key" in caplog.text


def test_a_fault_in_the_link_gives_the_lease_up(linked, caplog):
    gateway, target = linked
    gateway.give(lending())
    gateway.answer = "no response at all"
    eventually(lambda: not target.is_paired, 10)
    assert link.FAILED in caplog.text


@pytest.mark.parametrize("typed", ["", "/", "/v1", "/v1/", "/fleet", " "])
def test_any_url_of_the_fleet_will_do(typed):
    options = Options.parse({"fleet": f"http://fleet:8000{typed}"})
    assert options.url == "http://fleet:8000/fleet/targets"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (None, "missing required field `fleet`"),
        ({"fleet": "fleet:8000"}, "use .*http://HOST"),
        ({"fleet": "http://fleet:port"}, "Port"),
        ({"fleet": "http://me:hush@fleet"}, "put the key in SPECTRE_API_KEY"),
        ({"fleet": "http://fleet", "api_key": "hush"}, "unknown field `api_key`"),
        ({"fleet": "http://fleet", "policy": "fast"}, "policy"),
        ({"fleet": "http://fleet", "one_tenant": "false"}, "one_tenant"),
    ],
)
def test_bad_options_are_refused_with_their_cause_and_no_secret(options, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        Options.parse(options)
    assert "hush" not in str(raised.value)


def test_a_served_name_that_is_too_long_needs_another():
    options = Options("http://fleet")
    with pytest.raises(ValueError, match=r"speculator_options\.name"):
        options.name_for("a" * 65)
    assert replace(options, name="short").name_for("a" * 65) == "short"


def test_a_key_may_end_with_a_newline_but_have_none_inside(monkeypatch):
    monkeypatch.setenv("SPECTRE_API_KEY", "hush\n")
    assert read_key() == "hush"
    monkeypatch.setenv("SPECTRE_API_KEY", "hush\nmore")
    with pytest.raises(ValueError, match="one key"):
        read_key()


@pytest.mark.parametrize("installed", ["0.33.2", "0.35.0", "0.360.0", "0.37.0rc1"])
def test_another_vllm_is_named_and_not_stopped_by_a_plugin_that_it_does_not_use(
    monkeypatch, caplog, installed
):
    monkeypatch.setattr(vllm_plugin, "version", lambda name: installed)
    vllm_plugin.register()  # this environment lacks vLLM's interface, as an old vLLM does
    assert f"needs vLLM 0.36, and this is {installed}" in caplog.text
